package shm

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// Network is that of the control socket, as package net names it.
const Network = "unixpacket"

const handshakeTimeout = 5 * time.Second

// A channel carries control messages, each with at most one descriptor.
type channel struct{ conn *net.UnixConn }

func (c channel) send(b body, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := c.conn.WriteMsgUnix(encode(b), rights, nil)
	return err
}

// receive returns a descriptor of -1 if none came. A disconnect message is an error.
func (c channel) receive() (b body, fd int, err error) {
	message, control := make([]byte, messageSize+1), make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := c.conn.ReadMsgUnix(message, control)
	if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) {
		return nil, -1, errors.New("the peer has gone")
	} else if err != nil {
		return nil, -1, err
	}
	fd = firstDescriptor(control[:controlSize])
	b, err = decode(message[:n])
	if d, ok := b.(*disconnect); ok {
		err = fmt.Errorf("the peer disconnected, saying %q", unix.ByteSliceToString(d.Reason[:]))
	}
	if err != nil {
		closeIfOpen(fd)
		return nil, -1, err
	}
	return b, fd, nil
}

// firstDescriptor closes any others.
func firstDescriptor(control []byte) int {
	first := -1
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i]) // another kind holds none
		for _, fd := range fds {
			if first < 0 {
				first = fd
			} else {
				unix.Close(fd)
			}
		}
	}
	return first
}

func closeIfOpen(fd int) {
	if fd >= 0 {
		unix.Close(fd)
	}
}

// expect receives one message, which must be a B.
func expect[B body](c channel) (want B, err error) {
	b, fd, err := c.receive()
	if err != nil {
		return want, err
	}
	closeIfOpen(fd)
	want, ok := b.(B)
	if !ok {
		return want, fmt.Errorf("a message of type %d came in place of %d", b.messageType(), want.messageType())
	}
	return want, nil
}

// Wait returns when the connection ends, with the reason.
func (c channel) Wait() error {
	_, err := expect[*disconnect](c)
	return err
}

// hangUp tells the peer why, if it is listening, and ends Wait.
func (c channel) hangUp(reason string) error {
	var d disconnect
	copy(d.Reason[:len(d.Reason)-1], reason)
	_ = c.conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	_ = c.send(&d)
	return c.conn.Close()
}
