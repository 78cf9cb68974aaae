package portable

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/millrace-io/millrace/internal/host"
)

// Package ipv4 has no control messages on Windows. A packet's destination is
// there its socket's address, which may be unspecified.
const knowsDestinations = runtime.GOOS != "windows"

// A socket is empty once a read has waited this long, and is given up on if it
// stays busy for drainLimit.
const emptyAfter, drainLimit = 5 * time.Millisecond, 250 * time.Millisecond

// An endpoint is a socket, and the goroutine that reads it.
type endpoint struct {
	device *Device
	conn   *net.UDPConn
	local  netip.AddrPort

	holders, readers int // the rules that are bound to it, and those of them that are added
	stopping         atomic.Bool
	reading          sync.WaitGroup
}

func networkOf(a netip.Addr) string {
	if a.Is4() {
		return "udp4"
	}
	return "udp6"
}

func (d *Device) listen(at netip.AddrPort) (*endpoint, error) {
	conn, err := d.open(at)
	const windowsAddressInUse = syscall.Errno(10048)
	if errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, windowsAddressInUse) {
		return nil, fmt.Errorf("UDP %v is %w: %w; stop the program that has it", at, host.ErrInUse, err)
	} else if err != nil {
		return nil, err
	}
	e := &endpoint{device: d, conn: conn, local: netip.AddrPortFrom(at.Addr(), conn.LocalAddr().(*net.UDPAddr).AddrPort().Port()), holders: 1}
	// Some systems refuse a size that is too large, rather than cap it.
	for size := d.opts.ReceiveBuffer; size > 1<<16 && conn.SetReadBuffer(size) != nil; {
		size /= 2
	}
	if knowsDestinations && at.Addr().Is4() {
		err = ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true)
	} else if knowsDestinations {
		err = ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("asking for packets' destinations: %w", err), conn.Close())
	}
	return e, nil
}

// open joins a group on the first interface, or where the system chooses.
func (d *Device) open(at netip.AddrPort) (conn *net.UDPConn, err error) {
	if !at.Addr().IsMulticast() {
		return net.ListenUDP(networkOf(at.Addr()), net.UDPAddrFromAddrPort(at))
	}
	var link *net.Interface
	if len(d.opts.Interfaces) > 0 {
		if link, err = net.InterfaceByName(d.opts.Interfaces[0]); err != nil {
			return nil, err
		}
	}
	return net.ListenMulticastUDP(networkOf(at.Addr()), link, net.UDPAddrFromAddrPort(at))
}

// serves reports whether the endpoint gets an address's packets, and can tell them apart.
func (e *endpoint) serves(a netip.Addr) bool {
	own := e.local.Addr()
	return own == a || own.IsUnspecified() && own.Is4() == a.Is4() && !a.IsMulticast() && knowsDestinations
}

func (e *endpoint) start() {
	e.stopping.Store(false)
	_ = e.conn.SetReadDeadline(time.Time{}) // it fails only once closed
	e.reading.Go(e.read)
}

// stop has the goroutine end once it has emptied the socket.
func (e *endpoint) stop() {
	e.stopping.Store(true)
	_ = e.conn.SetReadDeadline(time.Now())
}

func (e *endpoint) close() {
	e.conn.Close()
	e.reading.Wait()
}

func (e *endpoint) read() {
	payload, control := make([]byte, 1<<16), make([]byte, 128)
	var drainUntil time.Time
	for {
		draining := e.stopping.Load()
		if draining {
			drainUntil = cmp.Or(drainUntil, time.Now().Add(drainLimit))
			_ = e.conn.SetReadDeadline(time.Now().Add(emptyAfter))
		}
		n, controlSize, _, src, err := e.conn.ReadMsgUDPAddrPort(payload, control)
		switch {
		case err == nil:
			e.deliver(src, e.destination(control[:controlSize]), payload[:n])
		case errors.Is(err, net.ErrClosed), draining:
			return
		case !errors.Is(err, os.ErrDeadlineExceeded):
			time.Sleep(time.Millisecond) // it tells of an earlier send, and costs no packet
		}
		if draining && time.Now().After(drainUntil) {
			return
		}
	}
}

func (e *endpoint) destination(control []byte) netip.Addr {
	var v4 ipv4.ControlMessage
	var v6 ipv6.ControlMessage
	switch own := e.local.Addr(); {
	case len(control) == 0:
	case own.Is4() && v4.Parse(control) == nil && v4.Dst != nil:
		return netip.AddrFrom4([4]byte(v4.Dst.To4()))
	case own.Is6() && v6.Parse(control) == nil && v6.Dst != nil:
		return netip.AddrFrom16([16]byte(v6.Dst))
	}
	return e.local.Addr()
}

// deliver keeps each sender's datagrams on one tile.
func (e *endpoint) deliver(src netip.AddrPort, dst netip.Addr, payload []byte) {
	if dst.IsMulticast() && dst != e.local.Addr() {
		return // a copy of what the group's own socket gets
	}
	queues := e.device.queues
	src = netip.AddrPortFrom(src.Addr().Unmap().WithZone(""), src.Port())
	queues[maphash.Comparable(seed, src)%uint64(len(queues))].put(src, netip.AddrPortFrom(dst, e.local.Port()), payload)
}

var seed = maphash.MakeSeed()
