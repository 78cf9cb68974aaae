//go:build linux

package route

import (
	"errors"
	"os"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
)

// A kernelConn is a netlink socket that is replaced when it fails, since an
// unread reply would put every later one out of step. The holder of Router.mu uses it.
type kernelConn struct {
	dial    func() (host.Netlink, error)
	socket  host.Netlink // nil until it is needed
	failure error        // the latest, until the router takes it
}

func dialKernel() (host.Netlink, error) { return netlink.Dial(unix.NETLINK_ROUTE, nil) }

func (c *kernelConn) Execute(request netlink.Message) ([]netlink.Message, error) {
	if c.socket == nil {
		socket, err := c.dial()
		if err != nil {
			c.failure = err
			return nil, err
		}
		c.socket = socket
	}
	replies, err := c.socket.Execute(request)
	if err != nil && !isAnswer(err) {
		c.failure = errors.Join(err, c.Close())
	}
	return replies, err
}

// isAnswer tells the kernel's refusal, such as "no route", from a failure to ask.
func isAnswer(err error) bool {
	_, fromSocket := errors.AsType[*os.SyscallError](err)
	errno, ok := errors.AsType[unix.Errno](err)
	return ok && !fromSocket && errno != unix.ENOMEM && errno != unix.ENOBUFS
}

func (c *kernelConn) Close() error {
	socket := c.socket
	if socket == nil {
		return nil
	}
	c.socket = nil
	return socket.Close()
}
