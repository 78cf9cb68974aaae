package engine_test

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

func (r connRig) enginePair() (c *engine.PacketConn, peer udpConn) {
	r.Helper()
	own, peer := r.pair("127.0.0.1")
	return own.(*engine.PacketConn), peer
}

// numberedMessages have payloads that count up from first.
func numberedMessages(to netip.AddrPort, first, n int) (messages []engine.Message) {
	for i := range n {
		messages = append(messages, engine.Message{Addr: to, Payload: binary.BigEndian.AppendUint32(nil, uint32(first+i))})
	}
	return messages
}

func (r connRig) readNumbered(c *engine.PacketConn, from netip.AddrPort, first, count int) {
	r.Helper()
	messages := numberedMessages(netip.AddrPort{}, 0, 7)
	for next := first; next < first+count; {
		n, err := c.ReadBatch(messages)
		r.must(err)
		for _, m := range messages[:n] {
			if m.Addr != from || len(m.Payload) != 4 || int(binary.BigEndian.Uint32(m.Payload)) != next {
				r.Fatalf("got %v, want number %d from %v", m, next, from)
			}
			next++
		}
	}
}

func TestConnHidesItsDescriptors(t *testing.T) {
	var c net.PacketConn = new(engine.PacketConn)
	if _, ok := c.(syscall.Conn); ok {
		t.Error("quic-go would read the descriptor itself")
	}
}

func TestConnBatchesKeepTheirOrder(t *testing.T) {
	r := newConnRig(t, 2)
	r.must(r.engine.Start())
	from, _ := r.enginePair()
	to, _ := r.enginePair()
	r.must(from.SetWriteBuffer(500)) // so that each batch has to wait
	for first := 0; first < 2000; first += 100 {
		if n, err := from.WriteBatch(numberedMessages(connAddr(to), first, 100)); n != 100 || err != nil {
			t.Fatalf("wrote %d: %v", n, err)
		}
		r.readNumbered(to, connAddr(from), first, 100)
	}
	if n, err := to.ReadBatch(nil); n != 0 || err != nil {
		t.Errorf("an empty read gave %d, %v", n, err)
	}
}

func TestConnBatchStopsAtABadMessage(t *testing.T) {
	r := newConnRig(t, 1)
	r.must(r.engine.Start())
	c, _ := r.enginePair()
	for i, bad := range []struct {
		engine.Message
		cause error
	}{
		{engine.Message{}, tile.ErrUnreachable},
		{engine.Message{Addr: netip.MustParseAddrPort("[::1]:9")}, syscall.EAFNOSUPPORT},
		{engine.Message{Addr: connAddr(c), Payload: make([]byte, 65508)}, tile.ErrTooLarge},
	} {
		messages := numberedMessages(connAddr(c), 2*i, 4)
		messages[2] = bad.Message
		n, err := c.WriteBatch(messages)
		if r.wantError(err, "write", bad.cause); n != 2 {
			t.Fatalf("took %d messages before: %v", n, err)
		}
		r.readNumbered(c, connAddr(c), 2*i, 2)
	}
	r.must(r.engine.Close())
	if s := r.engine.Stats(); s.Sent != 6 || s.SendDrops["unreachable"] != 2 || s.SendDrops["too_large"] != 1 {
		t.Errorf("sent %d, and dropped %v", s.Sent, s.SendDrops)
	}
}

func TestConnAllocatesNothing(t *testing.T) {
	r := newConnRig(t, 1)
	r.must(r.engine.Start())
	c, _ := r.enginePair()
	self := connAddr(c)
	out, in := numberedMessages(self, 0, 16), numberedMessages(self, 0, 16)
	var b [64]byte
	allocations := testing.AllocsPerRun(200, func() {
		_, writing := c.WriteToUDPAddrPort(b[:], self)
		_, _, reading := c.ReadFromUDPAddrPort(b[:])
		left, err := c.WriteBatch(out)
		for n := 0; left > 0 && err == nil; left -= n {
			n, err = c.ReadBatch(in)
		}
		if err = errors.Join(writing, reading, err, c.SetDeadline(time.Now().Add(time.Minute))); err != nil {
			t.Fatal(err)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations a round", allocations)
	}
}

func TestConnCountsWhatASlowReaderMisses(t *testing.T) {
	const offered, size = 1000, 100
	r := newConnRig(t, 2)
	r.must(r.engine.Start())
	c, peer := r.enginePair()
	r.must(c.SetReadBuffer(20 * size))
	for range offered {
		_, err := peer.WriteTo(make([]byte, size), c.LocalAddr())
		r.must(err)
	}
	var s engine.Stats
	testutil.Eventually(t, "every datagram to be counted", func() bool {
		s = r.engine.Stats()
		return s.Received+s.Drops["socket_buffer"] == offered
	})
	if s.Delivered == 0 || s.Delivered > 20 || s.Received != s.Delivered+s.Drops["reader_full"] || s.Bytes != size*s.Delivered || s.Flows[0].Delivered != s.Delivered {
		t.Fatalf("the counts do not add up: %+v", s)
	}
	for range s.Delivered {
		r.must(connRead(c)())
	}
	r.pass(peer, c, []byte("nothing more was waiting"))
}

// fullConn has an unstarted engine, so nothing makes room for its next write.
func fullConn(t *testing.T) (r connRig, c *engine.PacketConn, write func() error) {
	r = newConnRig(t, 1)
	c, peer := r.enginePair()
	write = func() error { _, err := c.WriteTo(nil, peer.LocalAddr()); return err }
	r.must(errors.Join(c.SetWriteBuffer(1), c.SetWriteDeadline(time.Time{}), write()))
	return r, c, write
}

func TestConnWritesWaitForRoom(t *testing.T) {
	for name, end := range map[string]struct {
		action func(*engine.Engine, *engine.PacketConn) error
		cause  error
	}{
		"start":  {func(e *engine.Engine, _ *engine.PacketConn) error { return e.Start() }, nil},
		"buffer": {func(_ *engine.Engine, c *engine.PacketConn) error { return c.SetWriteBuffer(1000) }, nil},
		"close":  {func(_ *engine.Engine, c *engine.PacketConn) error { return c.Close() }, net.ErrClosed},
		"past":   {func(_ *engine.Engine, c *engine.PacketConn) error { return c.SetDeadline(time.Now()) }, os.ErrDeadlineExceeded},
		"future": {func(_ *engine.Engine, c *engine.PacketConn) error {
			return c.SetDeadline(time.Now().Add(10 * time.Millisecond))
		}, os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			r, c, write := fullConn(t)
			result, taken := r.blocked(write), uint64(1)
			if r.must(end.action(r.engine, c)); end.cause == nil {
				r.must(<-result)
				taken++
			} else {
				r.wantError(<-result, "write", end.cause)
			}
			r.must(r.engine.Close())
			if s := r.engine.Stats(); s.Sent != taken || s.SendDrops["queue_full"] != 0 {
				t.Errorf("took %d, sent %d, and dropped %v", taken, s.Sent, s.SendDrops)
			}
		})
	}
}

func TestConnEndsWithItsEngine(t *testing.T) {
	r := newConnRig(t, 2)
	r.must(r.engine.Start())
	idle, peer := r.enginePair()
	unread, _ := r.enginePair()
	result := r.blocked(connRead(idle))
	_, err := peer.WriteTo(nil, unread.LocalAddr())
	r.must(err)
	testutil.Eventually(t, "the datagram", func() bool { return r.engine.Stats().Delivered == 1 })
	r.must(r.engine.Close())

	r.wantError(<-result, "read", net.ErrClosed)
	r.must(connRead(unread)()) // what was delivered can still be read
	r.wantError(connRead(unread)(), "read", net.ErrClosed)
	_, err = idle.WriteTo(nil, peer.LocalAddr())
	r.wantError(err, "write", net.ErrClosed)
	_, err = r.engine.ListenPacket("udp", "127.0.0.1:0")
	r.wantError(err, "listen", net.ErrClosed)
	r.must(idle.Close())
}

// Whatever a write took is sent or counted, however the connection ends.
func TestConnClosesUnderLoad(t *testing.T) {
	for _, closing := range []string{"connection", "engine"} {
		t.Run(closing, func(t *testing.T) {
			r := newConnRig(t, 2)
			r.must(r.engine.Start())
			c, _ := r.enginePair()
			r.must(c.SetWriteBuffer(2000))
			var users sync.WaitGroup
			var written [3]uint64
			var errs [6]error
			for i := range written {
				users.Go(func() {
					for n := 0; errs[i] == nil; written[i] += uint64(n) {
						n, errs[i] = c.WriteBatch(numberedMessages(connAddr(c), 0, 50))
					}
				})
				users.Go(func() {
					for errs[3+i] == nil {
						_ = c.SetReadDeadline(time.Now().Add(time.Minute)) // the read reports a close
						errs[3+i] = connRead(c)()
					}
				})
			}
			testutil.Eventually(t, "some traffic", func() bool { return r.engine.Stats().Delivered > 2000 })
			if closing == "connection" {
				r.must(c.Close())
			}
			r.must(r.engine.Close())
			users.Wait()
			for i := range written {
				r.wantError(errs[i], "write", net.ErrClosed)
				r.wantError(errs[3+i], "read", net.ErrClosed)
			}
			if s, taken := r.engine.Stats(), written[0]+written[1]+written[2]; s.Sent+s.SendDrops["send_error"] != taken {
				t.Errorf("took %d, sent %d, and dropped %v", taken, s.Sent, s.SendDrops)
			}
		})
	}
}
