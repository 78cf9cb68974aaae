package portable

import (
	"errors"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/millrace-io/millrace/internal/backend"
)

// writeTimeout bounds a tile's wait for room in a socket.
const writeTimeout = time.Second

// A sender writes each datagram at once, and implements [backend.KernelSender].
type sender struct {
	device       *Device
	sent, failed uint64
}

func (s *sender) Send(src, dst netip.AddrPort, payload []byte) error {
	conn, from, err := s.device.socketFor(src, dst.Addr())
	if err != nil {
		return err
	}
	var control []byte
	if from.Is4() {
		control = (&ipv4.ControlMessage{Src: from.AsSlice()}).Marshal()
	} else if from.Is6() {
		control = (&ipv6.ControlMessage{Src: from.AsSlice()}).Marshal()
	}
	_ = conn.SetWriteDeadline(time.Now().Add(writeTimeout)) // the write fails too, if it is closed
	if _, _, err := conn.WriteMsgUDPAddrPort(payload, control, dst); err != nil {
		s.failed++
	} else {
		s.sent++
	}
	return nil
}

func (*sender) SendGRE(_, _ netip.Addr, _ []byte) error { return errors.ErrUnsupported }
func (*sender) Pending() int                            { return 0 }
func (*sender) Flush()                                  {}
func (*sender) WaitWhenFull()                           {}
func (s *sender) Counts() (sent, failed uint64)         { return s.sent, s.failed }

// socketFor returns the socket on src's port, or else one on a free port. From is the
// source address, if the socket must be told it.
func (d *Device) socketFor(src netip.AddrPort, dst netip.Addr) (conn *net.UDPConn, from netip.Addr, err error) {
	if knowsDestinations && src.Addr().BitLen() == dst.BitLen() && !src.Addr().IsMulticast() {
		from = backend.Specific(src.Addr())
	}
	d.portsMu.Lock()
	defer d.portsMu.Unlock()
	for _, e := range d.ports[src.Port()] {
		if own := e.local.Addr(); own == src.Addr() && !own.IsMulticast() && own.Is4() == dst.Is4() {
			return e.conn, netip.Addr{}, nil
		} else if own.Is4() == dst.Is4() && (conn == nil || own.IsUnspecified()) {
			conn = e.conn
		}
	}
	if conn != nil {
		return conn, from, nil
	}
	spare := &d.spares[dst.BitLen()/128]
	if *spare == nil {
		*spare, err = net.ListenUDP(networkOf(dst), nil)
	}
	return *spare, from, err
}
