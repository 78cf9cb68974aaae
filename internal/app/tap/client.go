package tap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/millrace-io/millrace/internal/app/control"
)

// A Client is a tap that has attached. It has every packet since Attach returned.
type Client struct {
	conn *control.Conn
	pipe *os.File
}

// Attach asks the daemon behind a control socket for packets. The context bounds only this call.
func Attach(ctx context.Context, path string, request Request) (*Client, error) {
	conn, err := control.Call(context.WithoutCancel(ctx), path, Command, request)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	m, err := conn.Receive()
	if err == nil && (m.Type != typeAttached || len(m.Files) != 1) {
		m.CloseFiles()
		err = fmt.Errorf("the daemon answers with a %q message and no pipe", m.Type)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	conn.Timeout = 0
	return &Client{conn, m.Files[0]}, nil
}

// Run gives the pcapng stream to show until the count is reached, ctx ends, the
// daemon stops or show fails, and then closes the client. It is no error if show
// finds that its own reader has gone.
func (c *Client) Run(ctx context.Context, show func(pcapng io.Reader) error) (counts Counts, err error) {
	defer c.conn.Close()
	stop := func() { _ = c.conn.Send(typeStop, nil) } // if that fails, Receive says why
	defer context.AfterFunc(ctx, stop)()
	shown := make(chan error, 1)
	go func() {
		err := show(c.pipe)
		if err != nil {
			stop()
		}
		shown <- errors.Join(err, c.pipe.Close())
	}()

	m, err := c.conn.Receive()
	if err == nil {
		m.CloseFiles()
		err = m.Decode(&counts)
	}
	var showErr error
	select {
	case showErr = <-shown:
	case <-ctx.Done():
		select {
		case showErr = <-shown:
		case <-time.After(drainTimeout):
			showErr = errors.New("nothing is reading the output, so its last packets are lost too")
		}
	}
	if errors.Is(showErr, syscall.EPIPE) {
		counts.ReaderLeft = true
		showErr = nil
	}
	return counts, errors.Join(err, showErr)
}
