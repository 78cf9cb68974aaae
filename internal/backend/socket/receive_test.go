package socket

import (
	"bytes"
	"errors"
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestPayloadsArriveWholeAndCanBeKept(t *testing.T) {
	testutil.NoLeaks(t)
	for _, companion := range []bool{false, true} {
		r := newRig(t, backend.Config{}, Options{Companion: companion})
		to, conn, q := r.listen(loopback4), bound(t, loopback4), r.Queues(0)[0]
		sizes := []int{0, 1473, 65507, 9000, 1472}
		var held []backend.Held
		for i, size := range sizes {
			send(conn, to, 1, pattern(size, i))
			testutil.Eventually(t, "a packet", func() bool { return r.poll(q) == 1 })
			if d := &r.burst.Descs[0]; !bytes.Equal(d.Payload(), pattern(size, i)) || r.burst.Bytes != uint64(size) {
				t.Errorf("%d bytes arrived as %d", size, d.PayloadLen)
			} else if h := (backend.Held{Desc: *d}); q.Keep(&h) {
				held = append(held, h)
			}
		}
		if len(held) != r.cfg.Spares {
			t.Fatalf("kept %d with %d spares", len(held), r.cfg.Spares)
		}
		testutil.Check(t, r.Close())
		for i, h := range held {
			if d := h.Desc; !bytes.Equal(d.Payload(), pattern(sizes[i], i)) || d.Src() != nameOf(conn) || d.Dst() != to {
				t.Errorf("kept packet %d: %d bytes from %v to %v", i, d.PayloadLen, d.Src(), d.Dst())
			}
			h.Pool.Release(1, func(int) mem.Ticket { return h.Ticket })
		}
	}
}

func TestDropsAreExact(t *testing.T) {
	r := newRig(t, backend.Config{Tiles: 2}, Options{ReceiveBuffer: 64 << 10})
	to := r.listen(loopback4)
	send(bound(t, loopback4), to, 5000, nil)
	// Runs that a local sender hands over in one piece must count singly too.
	for range 5000 {
		testutil.Check(t, r.Sender(0).Send(anySource, to, pattern(32, 0)))
	}
	r.Sender(0).Flush()
	var waiting, size int
	for _, q := range r.queues {
		w, s := q.Fill()
		waiting, size = waiting+w, size+s
	}
	if received := r.account(10000); received == 10000 || received > size || waiting < received/2 || waiting > received*2 {
		t.Errorf("received %d, where Fill gave %d of %d", received, waiting, size)
	}
	before := r.kernelDrops()
	r.steer()
	if after := r.kernelDrops(); after != before {
		t.Errorf("%d drops became %d when the sockets closed", before, after)
	}
}

func TestDropCounterWraps(t *testing.T) {
	r := newRig(t, backend.Config{}, Options{})
	to := r.listen(loopback4)
	r.endpoints[binding{addr: to.Addr(), port: to.Port()}].sockets[0].counter = math.MaxUint32 - 4
	if got := r.kernelDrops(); got != 5 {
		t.Errorf("%d drops, want 5", got)
	}
}

func TestCoalescedRunsSpanPolls(t *testing.T) {
	r := newRig(t, backend.Config{}, Options{GRO: true})
	to, conn, q := r.listen(loopback4), bound(t, loopback4), r.queues[0]
	testutil.Check(t, testutil.Must(conn.SyscallConn()).Control(func(fd uintptr) {
		testutil.Check(t, unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, 100))
	}))
	run := pattern(4930, 1)
	send(conn, to, 3, run)
	var got []byte
	testutil.Eventually(t, "150 datagrams", func() bool {
		r.poll(q)
		for _, d := range r.burst.Descs[:r.burst.N] {
			if got = append(got, d.Payload()...); d.PayloadLen == 100 {
				continue
			}
			h := backend.Held{Desc: d}
			q.Keep(&h)
			var headers packet.Headers
			if reason := headers.Parse(h.Desc.Bytes()); reason != drop.None || headers.PayloadLen != 30 || d.PayloadAt != header.Received4Size+4900 {
				t.Errorf("a run ends with %d bytes at %d: %v", headers.PayloadLen, d.PayloadAt, reason)
			}
			h.Pool.Release(1, func(int) mem.Ticket { return h.Ticket })
		}
		return len(got) >= 3*len(run)
	})
	if !bytes.Equal(got, slices.Repeat(run, 3)) {
		t.Error("the datagrams differ from those sent")
	}
}

func TestRemoveStopsArrivalsAndReleaseCountsTheRest(t *testing.T) {
	testutil.NoLeaks(t)
	r := newRig(t, backend.Config{Tiles: 2}, Options{})
	to, conn := r.listen(loopback4), bound(t, loopback4)
	sendAndSettle := func(n int) {
		send(conn, to, n, nil)
		send(conn, nameOf(conn), 1, nil)
		receive(t, conn)
	}
	sendAndSettle(10)
	testutil.Check(t, r.Remove(r.current))
	sendAndSettle(7)
	r.expect(10)
	testutil.Check(t, r.Add(r.current))
	sendAndSettle(70)
	testutil.Check(t, r.Remove(r.current))
	if got := r.kernelDrops(); got != 0 {
		t.Errorf("%d packets of a stopped flow were counted", got)
	}
	r.Release(r.current)
	if got := r.kernelDrops(); got != 70 || len(r.drain()) != 0 {
		t.Errorf("%d of 70 left-over packets were counted", got)
	}
	newRig(t, backend.Config{}, Options{}).steer("udp:" + to.String())
}

func TestPortIsALock(t *testing.T) {
	testutil.NoLeaks(t)
	first := newRig(t, backend.Config{Tiles: 2}, Options{})
	second := newRig(t, backend.Config{Tiles: 2}, Options{})
	own, conn := second.listen(loopback4), bound(t, loopback4)
	for _, taken := range []netip.AddrPort{first.listen(loopback4), nameOf(conn)} {
		fresh := netip.AddrPortFrom(addr("127.0.0.2"), own.Port())
		if err := second.try("udp:"+fresh.String(), "udp:"+taken.String()); !errors.Is(err, host.ErrInUse) {
			t.Errorf("taking %v: %v", taken, err)
		}
	}
	send(conn, own, 1, nil)
	if second.expect(1); len(second.endpoints) != 1 {
		t.Errorf("a failed Bind left %d endpoints", len(second.endpoints))
	}
}

func TestRulesAreCounted(t *testing.T) {
	r, conn := newRig(t, backend.Config{}, Options{}), bound(t, loopback4)
	rules := []flow.Rule{testutil.Must(r.BindFree(flow.Rule{Addr: loopback4}))}
	r.rules.Store(tableOf(rules))
	if err := r.Add(slices.Repeat(rules, 2)); err == nil || len(r.added) != 0 {
		t.Errorf("adding a rule more often than it was bound: %v, and %d are left", err, len(r.added))
	}
	testutil.Check(t, errors.Join(r.Bind(rules), r.Add(rules), r.Add(rules), r.Remove(rules)))
	r.Release(rules)
	send(conn, netip.AddrPortFrom(loopback4, rules[0].Port), 1, nil)
	r.expect(1)
	testutil.Check(t, r.Remove(rules))
	r.Release(slices.Repeat(rules, 2))
	if n := len(r.endpoints) + len(r.ports) + len(r.sockets) + len(r.bound) + len(r.added); n != 0 {
		t.Errorf("%d records are left", n)
	}
}

func TestEveryPortNeedsNoSocket(t *testing.T) {
	r := newRig(t, backend.Config{Tiles: 2}, Options{Companion: true})
	if r.steer("udp:*"); len(r.endpoints) != 0 || len(r.spread) != 1 || r.Sender(1) == nil {
		t.Errorf("the companion has %d endpoints, and spreads over %d tiles", len(r.endpoints), len(r.spread))
	}
}

func TestCompanionReadsOnlyWhenSignalled(t *testing.T) {
	r := newRig(t, backend.Config{}, Options{Companion: true})
	to, conn, q := r.listen(loopback4), bound(t, loopback4), r.queues[0]
	for range 100 {
		testutil.Eventually(t, "the signal to clear", func() bool { return r.poll(q) == 0 && !q.signalled.Load() })
		send(conn, to, 1, nil)
		r.expect(1)
	}
	send(conn, to, 1, nil)
	testutil.Eventually(t, "the descriptor to be readable", func() bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(q.Arm()), Events: unix.POLLIN}}, 0)
		return n == 1
	})
	if q.Woken(); r.poll(q) != 1 {
		t.Error("no packet after waking")
	}
}

func TestFlowsComeAndGoWhileTilesRun(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NoLeaks(t)
	r := newRig(t, backend.Config{Tiles: 2}, Options{})
	steady, passing := addrPort("127.0.0.1:9000"), addrPort("127.0.0.1:9001")
	rules := parse("udp:9000", "udp:9001")
	r.steer("udp:9000", "udp:9001")
	const each = 5000
	var received, finished atomic.Int64
	var tiles sync.WaitGroup
	for tile, q := range r.queues {
		tiles.Go(func() {
			s := r.Sender(tile)
			for i := range each {
				if err := errors.Join(s.Send(passing, steady, nil), s.Send(steady, passing, nil)); err != nil {
					t.Error(err)
				}
				if i%8 == 7 {
					s.Flush()
				}
				b := backend.Burst{Rules: &r.rules, Drops: new(drop.Counts)}
				q.Poll(&b)
				for _, d := range b.Descs[:b.N] {
					if d.Dst() == steady && d.Flow == 0 {
						received.Add(1)
					}
				}
			}
			finished.Add(1)
		})
	}
	for finished.Load() < 2 {
		testutil.Check(t, r.Remove(rules[1:]))
		r.Release(rules[1:])
		testutil.Check(t, errors.Join(r.Bind(rules[1:]), r.Add(rules[1:])))
	}
	tiles.Wait()
	testutil.Eventually(t, "the steady flow's packets", func() bool {
		received.Add(int64(len(slices.DeleteFunc(r.drain(), func(a arrived) bool { return a.flow != 0 }))))
		return received.Load() == 2*each
	})
}

func TestNoAllocation(t *testing.T) {
	r := newRig(t, backend.Config{}, Options{})
	to, other, s, payload := r.listen(loopback4), nameOf(bound(t, loopback4)), r.Sender(0), pattern(64, 0)
	r.steer("udp:" + to.String() + ",src=127.0.0.0/8")
	r.unfollow() // every goroutine's allocations count
	testutil.Check(t, r.cfg.Host.Close())
	if n := testing.AllocsPerRun(50, func() {
		for range 10 {
			_, _ = s.Send(to, other, payload), s.Send(anySource, to, payload)
		}
		s.Flush()
		r.queues[0].Fill()
		for got := 0; got < 10 && s.Failed == 0; {
			got += r.poll(r.queues[0])
		}
	}); n != 0 || s.Sent != 51*20 {
		t.Errorf("%v allocations a round, %d sent", n, s.Sent)
	}
}
