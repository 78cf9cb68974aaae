package conformance

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

func guestCard(t *testing.T, request string) { testutil.Sh(t, "$VM_SHARE/card "+request) }

// awaitEvent waits for an event, and forgets it and those before it.
func (r *rig) awaitEvent(kind engine.EventKind) (e engine.Event) {
	r.t.Helper()
	testutil.Eventually(r.t, string(kind), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		i := slices.IndexFunc(r.events, func(e engine.Event) bool { return e.Kind == kind })
		if i >= 0 {
			e, r.events = r.events[i], r.events[i+1:]
		}
		return i >= 0
	})
	if r.Stats().Events[kind] == 0 {
		r.t.Errorf("%s is not counted", kind)
	}
	return e
}

// A survivor is an engine that echoes one flow, records two, and holds packets
// from before any failure.
type survivor struct {
	*rig
	site *site
}

func (s *site) startSurvivor(t *testing.T) *survivor {
	v := &survivor{s.start(t, func(c *engine.Config) { c.RingSize = 256 }, "udp:9000", "gre/udp:9000"), s}
	v.add("udp:9001", func(b *tile.Batch) {
		for _, p := range b.Packets() {
			_ = b.Reply(&p, p.Payload()) // a failure is counted
		}
	})
	var mu sync.Mutex
	var kept []tile.Kept
	v.add("udp:9002", func(b *tile.Batch) {
		mu.Lock()
		defer mu.Unlock()
		for _, p := range b.Packets() {
			k, _ := b.Keep(&p)
			kept = append(kept, k)
		}
	})
	frames, want := stream("", spec{Dst: at(host4, 9002)}, 30)
	s.wire.inject(t, frames...)
	v.awaitStats("packets to keep", func(s engine.Stats) bool { return s.Delivered == 30 })
	t.Cleanup(func() {
		mu.Lock()
		defer mu.Unlock()
		for _, k := range kept {
			if got := string(k.Payload()); got != want[k.Src().Port()-10000].payload {
				t.Errorf("a held packet from %v became %q", k.Src(), got)
			}
		}
		tile.Release(kept...)
	})
	return v
}

// works sends more than a lap of each ring, both ways.
func (v *survivor) works() {
	v.t.Helper()
	plain, wantPlain := stream("udp:9000", spec{}, 900)
	for i := 0; i < len(plain); i += 150 {
		v.site.wire.inject(v.t, plain[i:i+150]...)
		v.expect(wantPlain[i : i+150]...)
	}
	gre, wantGRE := stream("gre/udp:9000", spec{Tunnel: testframe.GRE}, 50)
	v.site.wire.inject(v.t, gre...)
	v.expect(wantGRE...)
	v.site.wire.sent(v.t)
	v.site.wire.inject(v.t, v.questions()...)
	v.site.awaitSent(v.t, len(v.questions()))
}

func (v *survivor) questions() [][]byte {
	frames, _ := stream("", spec{Dst: at(host4, 9001)}, 60)
	return frames
}

func (v *survivor) finish() {
	stats := v.stop()
	asked := stats.Flows[2].Delivered
	if stats.Sent+sum(stats.SendDrops) != asked {
		v.t.Errorf("%d replies; sent %d, drops %v", asked, stats.Sent, stats.SendDrops)
	}
}

func testQueueFailures(t *testing.T, s *site) {
	const victim = 1
	v := s.startSurvivor(t)
	failures := map[string]func(){}
	if c := s.card; c != nil {
		failures["rq"], failures["sq"] = func() { c.FailReceiveQueue(victim) }, func() { c.FailSendQueue(victim) }
		failures["overrun"], failures["again"] = func() { c.OverrunCQ(victim) }, func() { c.OverrunCQ(victim) }
	} else {
		for _, request := range []string{"fail rq", "fail sq", "overrun rq", "overrun sq", "spoil sq", "spoil rq"} {
			failures[request] = func() { guestCard(t, fmt.Sprint(request, " ", victim)) }
		}
	}
	for name, fail := range failures {
		before := v.Stats()
		fail()
		s.wire.inject(t, v.questions()...) // a spoilt entry shows only when it is used
		if failed, mended := v.awaitEvent(engine.QueueFailed), v.awaitEvent(engine.QueueRecovered); failed.Tile != victim || mended.Tile != victim {
			t.Errorf("%s: %+v, then %+v", name, failed, mended)
		}
		v.awaitStats("the other tiles to go on", func(s engine.Stats) bool {
			return s.Tiles[0].Delivered > before.Tiles[0].Delivered && s.Tiles[2].Sent > before.Tiles[2].Sent
		})
		v.works()
	}
	if n := v.Stats().Events[engine.DeviceLost]; n != 0 {
		t.Errorf("the device was reopened %d times", n)
	}
	v.finish()
}

func (s *site) setLink(t *testing.T, state string) {
	switch {
	case s.card != nil:
		s.card.SetLink(state == "up")
	case s.veth != nil:
		s.veth.Sh("ip link set wire " + state + " && ip address replace fd00::1/64 dev wire nodad")
		_ = s.peer.Call("Agent.Reopen", true, nil) // it fails while the link is down
	default:
		guestCard(t, "link "+state)
	}
}

func testLinkFlap(t *testing.T, s *site) {
	v := s.startSurvivor(t)
	s.setLink(t, "down")
	v.awaitEvent(engine.LinkDown)
	s.setLink(t, "up")
	v.awaitEvent(engine.LinkUp)
	if s.peer != nil {
		s.peer.sh(t, "ping -c 1 -w 20 "+testutil.HostIP4)
	}
	v.works()
	v.finish()
}

// A loss takes a device away and brings it back.
type loss struct {
	remove, restore func()
	keepsInterface  bool
}

func (s *site) losses(t *testing.T) []loss {
	sh := func(command string) func() { return func() { testutil.Sh(t, command) } }
	switch {
	case s.card != nil:
		return []loss{{s.card.Remove, s.card.Restore, false}}
	case s.veth != nil:
		return []loss{{sh("ip link delete eth0"), func() {
			s.veth.Connect(s.queues)
			testutil.Check(t, s.peer.Call("Agent.Reopen", true, nil))
		}, false}}
	}
	const rdma, pci = "echo mlx5_core.rdma.0 >/sys/bus/auxiliary/drivers/mlx5_ib.rdma/", "echo 0000:00:04.0 >/sys/bus/pci/drivers/mlx5_core/"
	return []loss{
		{sh(rdma + "unbind"), sh(rdma + "bind"), true},
		{sh(pci + "unbind"), sh(pci + "bind && ip address add 198.18.0.2/24 dev eth0 && ip link set eth0 up"), false},
	}
}

func testDeviceLoss(t *testing.T, s *site) {
	v := s.startSurvivor(t)
	v.record("udp:239.1.1.1:9003")
	for _, l := range s.losses(t) {
		l.remove()
		v.awaitEvent(engine.DeviceLost)
		v.awaitStats("the engine to leave the device", func(s engine.Stats) bool { return s.Degraded })
		testutil.Check(t, v.Health())
		if l.keepsInterface {
			v.works() // through the kernel's sockets
		} else if s.peer != nil {
			local := Datagram{addrPort("127.0.0.1:1001"), addrPort("127.0.0.1:9000"), []byte("local")}
			_, err := listen(t, local.Local).WriteToUDPAddrPort(local.Payload, local.Remote)
			testutil.Check(t, err)
			v.expect(local.delivery("udp:9000"))
		}
		l.restore()
		v.awaitEvent(engine.DeviceRestored)
		if s.peer != nil {
			s.peer.sh(t, "ping -c 1 -w 20 "+testutil.HostIP4)
			testutil.Sh(t, "ip maddress show eth0 | grep 239.1.1.1")
		}
		v.works()
		tagged := spec{VLANs: []uint16{7}} // which only the fast path brings
		s.wire.inject(t, tagged.Build())
		if v.expect(deliveryOf("udp:9000", tagged)); v.Stats().Degraded {
			t.Error("still degraded")
		}
	}
	v.finish()
}
