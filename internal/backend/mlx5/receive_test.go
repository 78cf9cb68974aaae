package mlx5_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/rss"
)

func datagram(payload string) []byte { return testframe.Spec{Payload: []byte(payload)}.Build() }

func randomSource(random *rand.Rand, v6 bool) netip.AddrPort {
	a, b, port := byte(random.Uint32()), byte(random.Uint32()), uint16(random.Uint32())
	if v6 {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte{0xfd, 7: a, 15: b}), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 19, a, b}), port)
}

func TestSpreadIsThatOfPackageRSS(t *testing.T) {
	for _, tiles := range []int{1, 3, 5} {
		for _, noGRE := range []bool{false, true} {
			t.Run(fmt.Sprintf("tiles=%d,noGRE=%v", tiles, noGRE), func(t *testing.T) {
				r := start(t, softnic.Config{NoGRE: noGRE}, tiles, "udp:9000", "gre/udp:9000")
				table, err := rss.NewTable(tiles, 2048)
				testutil.Check(t, err)
				random, used := rand.New(rand.NewPCG(1, 2)), map[int]bool{}
				for i := range 600 {
					s := testframe.Spec{
						Src: randomSource(random, i&1 != 0), OuterSrc: randomSource(random, i&2 != 0).Addr(),
						Tunnel: testframe.Tunnel(i % 3), Options: i&4 != 0, Payload: fmt.Append(nil, i),
					}.Filled()
					hash := testKey.Hash(s.Src, s.Dst)
					if noGRE && s.Tunnel != testframe.None {
						hash = testKey.Hash(netip.AddrPortFrom(s.OuterSrc, 0), netip.AddrPortFrom(s.OuterDst, 0))
					}
					r.receive(s.Build(), softnic.Queued)
					got := r.drain()
					if len(got) != 1 || got[0].tile != table.Tile(hash) || got[0].src != s.Src || got[0].dst != s.Dst || got[0].payload != string(s.Payload) {
						t.Fatalf("%+v gave %+v, want it on tile %d", s, got, table.Tile(hash))
					}
					used[got[0].tile] = true
				}
				if len(used) != tiles {
					t.Errorf("only tiles %v got packets", used)
				}
			})
		}
	}
}

func TestBadPacketsAreCountedByReason(t *testing.T) {
	flip := func(s testframe.Spec, at int) []byte {
		s.Payload = make([]byte, 40)
		frame := s.Build()
		frame[(at+len(frame))%len(frame)] ^= 1
		return frame
	}
	const ttl = 22
	gre, v6 := testframe.Spec{Tunnel: testframe.GRE}, testframe.Spec{Src: netip.MustParseAddrPort("[fd00::1]:1")}
	noSum6 := v6.Build()
	clear(noSum6[60:62])
	for _, noChecksums := range []bool{false, true} {
		r := start(t, softnic.Config{NoChecksums: noChecksums}, 1, "udp:9000", "gre/udp:9000")
		for name, c := range map[string]struct {
			frame []byte
			want  drop.Reason
		}{
			"payload":       {flip(testframe.Spec{}, -1), drop.BadUDPChecksum},
			"IPv6 payload":  {flip(v6, -1), drop.BadUDPChecksum},
			"IPv6, no sum":  {noSum6, drop.BadUDPChecksum},
			"header":        {flip(testframe.Spec{}, ttl), drop.BadIPChecksum},
			"inner payload": {flip(gre, -1), drop.BadUDPChecksum},
			"inner header":  {flip(gre, ttl+24), drop.BadIPChecksum},
			"outer header":  {flip(gre, ttl), drop.BadIPChecksum},
			"GRE checksum":  {flip(testframe.Spec{Tunnel: testframe.GRE, Checksum: true}, 38), drop.BadGREChecksum},
			"cut short":     {datagram(string(make([]byte, 100)))[:80], drop.Truncated},
			"too long":      {datagram(string(make([]byte, 2000))), drop.TooLong},
		} {
			r.drops = drop.Counts{}
			r.receive(c.frame, softnic.Queued)
			r.receive(datagram("good"), softnic.Queued)
			var want drop.Counts
			want[c.want] = 1
			if got := r.drain(); len(got) != 1 || got[0].payload != "good" || r.drops != want {
				t.Errorf("%s: delivered %+v and dropped %v, want one %v", name, got, r.drops.Named(), c.want)
			}
		}
	}
}

func TestLargestFrames(t *testing.T) {
	for _, mtu := range []int{1500, 9000, 65535} {
		r := start(t, softnic.Config{MTU: mtu}, 1, "udp:9000")
		payload := make([]byte, mtu-28)
		for i := range payload {
			payload[i] = byte(i % 251)
		}
		r.receive(testframe.Spec{VLANs: []uint16{1, 2}, Payload: payload}.Build(), softnic.Queued)
		if got := r.drain(); len(got) != 1 || got[0].payload != string(payload) {
			t.Errorf("MTU %d: %d packets, drops %v", mtu, len(got), r.drops.Named())
		}
	}
}

// Enough packets to wrap the 16-bit counters, from two wires at once.
func TestEveryPacketIsDeliveredOrCounted(t *testing.T) {
	const wires, each = 2, 80_000
	r := start(t, softnic.Config{}, 1, "udp:9000")
	frame := datagram("x")
	var senders sync.WaitGroup
	var dropped [wires]uint64
	for i := range wires {
		senders.Go(func() {
			for queued := 0; queued < each; {
				if r.card.Receive(frame) == softnic.Queued {
					queued++
				} else {
					dropped[i]++
					time.Sleep(time.Microsecond)
				}
			}
		})
	}
	for delivered := 0; delivered < wires*each && r.drops == (drop.Counts{}); {
		if r.poll(0) == 0 {
			time.Sleep(time.Microsecond)
			continue
		}
		delivered += r.burst.N
		r.Queues(0)[0].Recycle()
	}
	senders.Wait()
	if got := r.outOfBuffer(); got != dropped[0]+dropped[1] || len(r.drain()) != 0 || r.drops != (drop.Counts{}) {
		t.Errorf("out_of_buffer is %d, want %d; drops %v", got, dropped[0]+dropped[1], r.drops.Named())
	}
}

func TestFillCountsWaitingPackets(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	frame := datagram("x")
	for _, n := range []int{0, 1, 100, ringSize, 200, ringSize - 1, 0} {
		for range n {
			r.receive(frame, softnic.Queued)
		}
		if waiting, size := r.Queues(0)[0].Fill(); waiting != n || size != ringSize {
			t.Errorf("Fill is %d of %d, want %d", waiting, size, n)
		}
		r.drain()
	}
}

func TestStampsComeBackExactly(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	stamps := []int64{1, 1_700_000_000_123_456_789, 5, math.MaxInt64, 1 << 41}
	for _, ns := range stamps {
		r.card.Offer(datagram("x"), time.Unix(0, ns))
	}
	got := r.drain()
	for i, ns := range stamps {
		if got[i].unixNano != ns {
			t.Errorf("stamp %d came back as %d", ns, got[i].unixNano)
		}
	}
}

func TestKeptPacketsSurviveTheRing(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	q, filler := r.Queues(0)[0], datagram("filler")
	for round := range 3 {
		for i := range spares + 1 {
			r.receive(datagram(fmt.Sprint("kept", round, i)), softnic.Queued)
		}
		var held []backend.Held
		for len(held) < spares && r.poll(0) > 0 {
			for i := range r.burst.N {
				if h := (backend.Held{Desc: r.burst.Descs[i]}); q.Keep(&h) {
					held = append(held, h)
				}
			}
			q.Recycle()
		}
		r.drain()
		if len(held) != spares {
			t.Fatalf("kept %d packets with %d spares", len(held), spares)
		}
		for range 2 { // the ring keeps its full size
			for range ringSize {
				r.receive(filler, softnic.Queued)
			}
			if n := len(r.drain()); n != ringSize {
				t.Fatalf("%d packets in a full ring", n)
			}
		}
		for i, h := range held {
			if got := string(h.Desc.Payload()); got != fmt.Sprint("kept", round, i) {
				t.Errorf("kept packet %d reads %q", i, got)
			}
		}
		held[0].Pool.Release(len(held), func(i int) mem.Ticket { return held[i].Ticket })
	}
}

func readable(t *testing.T, fd int, timeout time.Duration) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
		if err != unix.EINTR {
			testutil.Check(t, err)
			return n > 0
		}
	}
}

func TestAPacketWakesAnArmedQueue(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	q := r.Queues(0)[0]
	const rounds = 10 // the sequence number has two bits
	for round := range rounds {
		early := round%2 == 1
		if early {
			r.receive(datagram("x"), softnic.Queued)
		}
		fd := q.Arm()
		q.Arm() // the first request stands
		if !early {
			if readable(t, fd, 0) {
				t.Fatal("an event without a packet")
			}
			r.receive(datagram("x"), softnic.Queued)
		}
		if !readable(t, fd, time.Minute) {
			t.Fatal("no event")
		}
		q.Woken()
		r.drain()
	}
	if got := r.card.Stats().Wakeups; got != rounds {
		t.Errorf("%d events, want %d", got, rounds)
	}
}

func TestReceivingAllocatesNothing(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000", "gre/udp:9000")
	frames := [][]byte{datagram("x"), testframe.Spec{Tunnel: testframe.GRE}.Build(), testframe.Spec{VLANs: []uint16{5}, Options: true}.Build()}
	q, delivered := r.Queues(0)[0], 0
	const runs = 200
	allocs := testing.AllocsPerRun(runs, func() {
		q.Arm()
		for _, frame := range frames {
			r.card.Receive(frame)
		}
		q.Woken()
		q.Fill()
		for r.burst = (backend.Burst{Rules: &r.table, Drops: &r.drops}); q.Poll(&r.burst) > 0; r.burst.N = 0 {
			delivered += r.burst.N
			q.UnixNano(r.burst.Descs[0].Stamp)
			q.Recycle()
		}
	})
	if allocs != 0 || delivered != (runs+1)*len(frames) {
		t.Errorf("%v allocations a run; %d packets", allocs, delivered)
	}
}

func BenchmarkSoftwareNIC(b *testing.B) {
	r := start(b, softnic.Config{}, 1, "udp:9000", "gre/udp:9001")
	q, frame := r.Queues(0)[0], datagram("x")
	for i := 0; b.Loop(); i++ {
		if r.card.Receive(frame); i%backend.BurstSize == backend.BurstSize-1 {
			r.poll(0)
			q.Recycle()
		}
	}
}
