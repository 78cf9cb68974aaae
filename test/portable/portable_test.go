// Package portable uses the library as a program on macOS or Windows would. It
// imports no test helpers, as those need Linux.
package portable

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T) *engine.Engine {
	cfg := engine.Config{Tiles: 2}
	if runtime.GOOS == "linux" {
		cfg.Backend = engine.Portable
	}
	e, err := engine.Open(cfg)
	check(t, err)
	t.Cleanup(func() { check(t, e.Close()) })
	check(t, e.Start())
	if got := e.Info().Backend; got != engine.Portable {
		t.Fatalf("the back end is %s", got)
	}
	return e
}

func echo(b *tile.Batch) {
	for _, p := range b.Packets() {
		_ = b.Reply(&p, p.Payload()) // the client misses what fails
	}
}

const questions = 100

// ask expects each of its datagrams back.
func ask(t *testing.T, server string) {
	client, err := net.Dial("udp", server)
	check(t, err)
	defer client.Close()
	check(t, client.SetDeadline(time.Now().Add(30*time.Second)))
	answer := make([]byte, 100)
	for i := range questions {
		question := fmt.Sprint("question ", i)
		_, err := client.Write([]byte(question))
		check(t, err)
		n, err := client.Read(answer)
		check(t, err)
		if string(answer[:n]) != question {
			t.Fatalf("%q was answered with %q", question, answer[:n])
		}
	}
}

func TestAHandlerAnswers(t *testing.T) {
	e := start(t)
	free, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	server := free.LocalAddr().String()
	check(t, free.Close())
	_, err = e.AddFlow(engine.FlowConfig{Rule: flow.MustParse("udp:" + server), NewHandler: func(int) tile.Handler { return echo }})
	check(t, err)
	ask(t, server)
	check(t, e.Close())
	if s := e.Stats(); s.Delivered != questions || s.Sent != questions {
		t.Errorf("delivered %d, sent %d", s.Delivered, s.Sent)
	}
}

func TestAPacketConnAnswers(t *testing.T) {
	conn, err := start(t).ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	defer conn.Close()
	go func() {
		b := make([]byte, 100)
		for {
			n, from, err := conn.ReadFrom(b)
			if err != nil {
				return
			}
			_, _ = conn.WriteTo(b[:n], from) // the client misses what fails
		}
	}()
	ask(t, conn.LocalAddr().String())
}

func TestGREIsUnsupported(t *testing.T) {
	_, err := start(t).AddFlow(engine.FlowConfig{Rule: flow.MustParse("gre"), NewHandler: func(int) tile.Handler { return echo }})
	if !errors.Is(err, errors.ErrUnsupported) {
		t.Error(err)
	}
}
