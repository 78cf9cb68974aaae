package engine_test

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

// A udpConn is what a PacketConn and a *net.UDPConn have in common.
type udpConn interface {
	net.PacketConn
	ReadFromUDPAddrPort([]byte) (int, netip.AddrPort, error)
	WriteToUDPAddrPort([]byte, netip.AddrPort) (int, error)
	SetReadBuffer(int) error
	SetWriteBuffer(int) error
}

// A connRig listens by an engine, or by package net if it has none.
type connRig struct {
	*testing.T
	engine *engine.Engine
}

// newConnRig leaves its engine unstarted.
func newConnRig(t *testing.T, tiles int) connRig {
	testutil.NoLeaks(t)
	r := connRig{T: t}
	e, err := engine.Open(engine.Config{Tiles: tiles})
	r.must(err)
	t.Cleanup(func() { r.must(e.Close()) })
	r.engine = e
	return r
}

// likeUDPConn holds package net to a script too, so the script cannot be wrong.
func likeUDPConn(t *testing.T, script func(connRig)) {
	t.Run("net", func(t *testing.T) { script(connRig{T: t}) })
	t.Run("engine", func(t *testing.T) {
		r := newConnRig(t, 2)
		r.must(r.engine.Start())
		script(r)
	})
}

func (r connRig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r connRig) tryListen(network, address string) (udpConn, error) {
	if r.engine != nil {
		return r.engine.ListenPacket(network, address)
	}
	c, err := net.ListenPacket(network, address)
	if err != nil {
		return nil, err
	}
	return c.(*net.UDPConn), nil
}

// listen sets a distant deadline, so that a lost datagram fails the test.
func (r connRig) listen(network, address string) udpConn {
	r.Helper()
	c, err := r.tryListen(network, address)
	r.must(err)
	r.Cleanup(func() { c.Close() })
	r.must(c.SetDeadline(time.Now().Add(30 * time.Second)))
	return c
}

// pair returns the connection under test, and a kernel socket to talk to.
func (r connRig) pair(host string) (c, peer udpConn) {
	r.Helper()
	return r.listen("udp", host+":0"), connRig{T: r.T}.listen("udp", host+":0")
}

func connAddr(c net.PacketConn) netip.AddrPort { return c.LocalAddr().(*net.UDPAddr).AddrPort() }

func (r connRig) pass(from, to udpConn, payload []byte) {
	r.Helper()
	if n, err := from.WriteTo(payload, to.LocalAddr()); n != len(payload) || err != nil {
		r.Fatalf("wrote %d of %d bytes: %v", n, len(payload), err)
	}
	b := make([]byte, 1<<16)
	n, src, err := to.ReadFrom(b)
	if err != nil || !bytes.Equal(b[:n], payload) || src.String() != from.LocalAddr().String() {
		r.Fatalf("sent %d bytes from %v, and read %d from %v: %v", len(payload), from.LocalAddr(), n, src, err)
	}
}

func (r connRig) wantError(err error, op string, cause error) {
	r.Helper()
	e, ok := err.(*net.OpError)
	if !ok || e.Op != op || cause != nil && !errors.Is(err, cause) || e.Timeout() != (cause == os.ErrDeadlineExceeded) {
		r.Fatalf("got %#v (%[1]v), want a %s error from %v", err, op, cause)
	}
}

// blocked starts a call that should not return yet.
func (r connRig) blocked(call func() error) <-chan error {
	r.Helper()
	result := make(chan error, 1)
	go func() { result <- call() }()
	r.stillBlocked(result)
	return result
}

func (r connRig) stillBlocked(result <-chan error) {
	r.Helper()
	select {
	case err := <-result:
		r.Fatalf("the call returned early: %v", err)
	case <-time.After(30 * time.Millisecond):
	}
}

func connRead(c net.PacketConn) func() error {
	return func() error { _, _, err := c.ReadFrom(make([]byte, 10)); return err }
}

func TestConnCarriesEverySize(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		for host, most := range map[string]int{"127.0.0.1": 65507, "[::1]": 65527} {
			c, peer := r.pair(host)
			for _, size := range []int{0, 1, 1472, 1473, 9000, most} {
				payload := bytes.Repeat([]byte("abcdefg"), 10000)[:size]
				r.pass(peer, c, payload)
				r.pass(c, peer, payload)
			}
			_, err := c.WriteTo(make([]byte, most+1), peer.LocalAddr())
			r.wantError(err, "write", syscall.EMSGSIZE)
			r.pass(c, c, []byte("to itself"))
		}
	})
}

func TestConnCutsToShortBuffers(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		c, peer := r.pair("127.0.0.1")
		for _, room := range []int{3, 0} {
			_, err := peer.WriteTo([]byte("abcdef"), c.LocalAddr())
			r.must(err)
			b := []byte("......")
			n, src, err := c.ReadFromUDPAddrPort(b[:room])
			if want := "abcdef"[:room] + "......"[room:]; err != nil || n != room || string(b) != want || src != connAddr(peer) {
				r.Fatalf("read %d bytes from %v, leaving %q: %v", n, src, b, err)
			}
			r.pass(peer, c, []byte("the rest is gone"))
		}
	})
}

func TestConnFamilies(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		for _, want := range []struct {
			network, address, local string
			v4, v6                  bool
		}{
			{"udp", ":0", "::", true, true},
			{"udp", "", "::", true, true},
			{"udp", "0.0.0.0:0", "::", true, true},
			{"udp4", ":0", "0.0.0.0", true, false},
			{"udp6", ":0", "::", false, true},
			{"udp", "127.0.0.1:0", "127.0.0.1", true, false},
			{"udp6", "[::1]:0", "::1", false, true},
		} {
			c := r.listen(want.network, want.address)
			local := connAddr(c)
			if local.Addr().String() != want.local || local.Port() == 0 {
				r.Fatalf("%+v is on %v", want, local)
			}
			for host, works := range map[string]bool{"127.0.0.1": want.v4, "[::1]": want.v6} {
				peer := connRig{T: r.T}.listen("udp", host+":0")
				if _, err := c.WriteTo(nil, peer.LocalAddr()); (err == nil) != works {
					r.Fatalf("%+v, writing to %s: %v", want, host, err)
				} else if !works {
					continue
				}
				_, src, err := peer.ReadFromUDPAddrPort(make([]byte, 1))
				if err != nil || src.Port() != local.Port() {
					r.Fatalf("%+v wrote from %v: %v", want, src, err)
				}
				_, err = peer.WriteToUDPAddrPort(nil, src)
				r.must(errors.Join(err, connRead(c)()))
			}
			r.must(c.Close())
		}
	})
}

func TestConnRefusesBadAddresses(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		c, peer := r.pair("127.0.0.1")
		for _, bad := range [][2]string{{"", ":0"}, {"udp5", ":0"}, {"udp", "127.0.0.1"}, {"udp", ":65536"}, {"udp4", "[::1]:0"}, {"udp6", "127.0.0.1:0"}} {
			_, err := r.tryListen(bad[0], bad[1])
			r.wantError(err, "listen", nil)
		}
		for _, taken := range []udpConn{c, peer} {
			_, err := r.tryListen("udp", taken.LocalAddr().String())
			r.wantError(err, "listen", syscall.EADDRINUSE)
		}
		for _, bad := range []net.Addr{nil, (*net.UDPAddr)(nil), &net.TCPAddr{}, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}} {
			_, err := c.WriteTo(nil, bad)
			r.wantError(err, "write", nil)
		}
		_, err := c.WriteTo(nil, &net.UDPAddr{Port: int(connAddr(peer).Port())}) // no address means this host
		r.must(errors.Join(err, connRead(peer)()))
	})
}

func TestConnDeadlines(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		c, peer := r.pair("127.0.0.1")
		past, send := time.Unix(1, 0), func() error { _, err := peer.WriteTo(nil, c.LocalAddr()); return err }

		r.must(errors.Join(send(), c.SetDeadline(past)))
		r.wantError(connRead(c)(), "read", os.ErrDeadlineExceeded)
		_, err := c.WriteTo([]byte("late"), peer.LocalAddr())
		r.wantError(err, "write", os.ErrDeadlineExceeded)
		r.must(c.SetWriteDeadline(time.Time{}))
		r.pass(c, peer, []byte("writes have their own deadline"))
		r.must(errors.Join(c.SetReadDeadline(time.Time{}), connRead(c)())) // the datagram has waited

		soon := time.Now().Add(20 * time.Millisecond)
		r.must(c.SetReadDeadline(soon))
		for range 2 {
			if r.wantError(connRead(c)(), "read", os.ErrDeadlineExceeded); time.Now().Before(soon) {
				r.Fatal("the deadline came early")
			}
		}

		for _, later := range []time.Time{{}, time.Now().Add(time.Hour), time.Unix(1<<40, 0)} {
			r.must(errors.Join(c.SetReadDeadline(time.Now().Add(10*time.Millisecond)), c.SetReadDeadline(later)))
			result := r.blocked(connRead(c))
			r.must(errors.Join(send(), <-result))
		}

		for _, wait := range []time.Duration{-time.Second, 10 * time.Millisecond} {
			r.must(c.SetReadDeadline(time.Time{}))
			first, second := r.blocked(connRead(c)), r.blocked(connRead(c))
			r.must(c.SetReadDeadline(time.Now().Add(time.Hour)))
			r.stillBlocked(first)
			r.must(c.SetReadDeadline(time.Now().Add(wait)))
			r.wantError(<-first, "read", os.ErrDeadlineExceeded)
			r.wantError(<-second, "read", os.ErrDeadlineExceeded)
		}
	})
}

func TestConnClose(t *testing.T) {
	likeUDPConn(t, func(r connRig) {
		c, peer := r.pair("127.0.0.1")
		first, second := r.blocked(connRead(c)), r.blocked(connRead(c))
		_, err := c.WriteTo(nil, peer.LocalAddr())
		r.must(errors.Join(err, c.Close()))
		r.wantError(<-first, "read", net.ErrClosed)
		r.wantError(<-second, "read", net.ErrClosed)
		if _, src, err := peer.ReadFromUDPAddrPort(make([]byte, 1)); err != nil || src != connAddr(c) {
			r.Fatalf("the last datagram came from %v, not %v: %v", src, connAddr(c), err)
		}

		r.wantError(connRead(c)(), "read", net.ErrClosed)
		_, err = c.WriteTo(nil, peer.LocalAddr())
		r.wantError(err, "write", net.ErrClosed)
		r.wantError(c.Close(), "close", net.ErrClosed)
		for _, err := range []error{c.SetDeadline(time.Now()), c.SetReadBuffer(1), c.SetWriteBuffer(1)} {
			r.wantError(err, "set", net.ErrClosed)
		}
		r.pass(peer, r.listen("udp", c.LocalAddr().String()), []byte("the port is free at once"))
	})
}
