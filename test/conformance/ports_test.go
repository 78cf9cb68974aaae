package conformance

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

var otherHost, otherPeer = netip.MustParseAddr("198.18.1.2"), netip.MustParseAddr("198.18.1.1")

// An otherPort is one more interface of a site. It comes first in the engine, so
// that the whole suite runs on a port whose number is not 0.
type otherPort struct {
	name string
	// send has the peer send a datagram, and answers returns how many have come back.
	send            func(t *testing.T, d Datagram)
	answers         func(t *testing.T) int
	remove, restore func()
}

func (s *site) addOtherCard(t *testing.T) {
	mac := [6]byte{2, 0, 0, 0, 1, 2}
	var answers atomic.Int64
	card := softnic.New(softnic.Config{
		MAC: mac, Addrs: []netip.Prefix{netip.PrefixFrom(otherHost, 24)}, LinkIndex: 3, Transmit: func([]byte) { answers.Add(1) },
	})
	t.Cleanup(func() { testutil.Check(t, card.Close()) })
	s.other = &otherPort{
		name: seam.Plug(&s.cfg, card),
		send: func(_ *testing.T, d Datagram) {
			card.Receive(spec{Src: d.Local, Dst: d.Remote, DstMAC: mac[:], Payload: d.Payload}.Build())
		},
		answers: func(*testing.T) int { return int(answers.Swap(0)) },
		remove:  card.Remove,
		restore: card.Restore,
	}
}

func (s *site) addOtherVeth(t *testing.T) {
	connect := func() { s.veth.Link("eth1", "wire1", netip.PrefixFrom(otherHost, 24), netip.PrefixFrom(otherPeer, 24)) }
	connect()
	s.other = &otherPort{
		name:    "eth1",
		send:    func(t *testing.T, d Datagram) { s.peer.send(t, d) },
		answers: func(t *testing.T) int { return len(s.peer.receive(t, at(otherPeer, 1000))) },
		remove:  func() { testutil.Sh(t, "ip link delete eth1") },
		restore: connect,
	}
}

func TestTwoSoftwareNICs(t *testing.T) {
	s := simulatedSite(t, softnic.Config{})
	s.addOtherCard(t)
	s.runSuite(t)
}

func TestTwoPortsOnAFXDP(t *testing.T) { onTwoVeths(t, engine.Config{Backend: engine.AFXDP, Tiles: 2}) }

func TestTwoPortsOnSockets(t *testing.T) {
	onTwoVeths(t, engine.Config{Backend: engine.Socket, Tiles: 2})
}

func onTwoVeths(t *testing.T, cfg engine.Config) {
	t.Parallel()
	if testutil.Isolate(t) {
		s := vethSite(t, 2, cfg)
		s.addOtherVeth(t)
		s.runSuite(t)
	}
}

// Another engine's XDP program leaves the first port with sockets.
func TestEachPortGetsItsOwnBackend(t *testing.T) {
	t.Parallel()
	if !testutil.Isolate(t) {
		return
	}
	s := vethSite(t, 2, engine.Config{Backend: engine.Auto, Tiles: 2})
	s.addOtherVeth(t)
	occupant := testutil.Must(engine.Open(engine.Config{Interface: s.other.name, Backend: engine.AFXDP, RingSize: 64}))
	defer occupant.Close()
	r := s.start(t, nil)
	if ports := r.Info().Ports; ports[0].Backend != engine.Socket || !strings.Contains(ports[0].Reason, "XDP program") || ports[1].Backend != engine.AFXDP {
		t.Fatalf("%+v", ports)
	}
	everyPort := func(rule string) error {
		f, err := r.AddFlow(engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return func(*tile.Batch) {} }})
		if err == nil {
			err = f.Close()
		}
		return err
	}
	if err := everyPort("udp:*"); err == nil || !strings.Contains(err.Error(), "cannot take every port") {
		t.Errorf("udp:* on a port that has only sockets: %v", err)
	}
	testutil.Check(t, everyPort("udp:*,if=eth0"))
	r.stop()
	testRulesByInterface(t, s)
}

func fromOtherPeer(port uint16, payload string) Datagram {
	return Datagram{at(otherPeer, 1000), at(otherHost, port), []byte(payload)}
}

func testRulesByInterface(t *testing.T, s *site) {
	here, there := "udp:9001,if="+s.cfg.Interface, "udp:9001,if="+s.other.name
	r := s.start(t, nil, "udp:9000", here, there)
	for port, rules := range map[uint16][2]string{9000: {"udp:9000", "udp:9000"}, 9001: {here, there}} {
		a, b := spec{Dst: at(host4, port), Payload: []byte("A")}, fromOtherPeer(port, "B")
		s.wire.inject(t, a.Build())
		s.other.send(t, b)
		r.expect(deliveryOf(rules[0], a), b.delivery(rules[1]))
	}
	for rule, want := range map[string]string{"udp:9001": "overlaps", "udp:9002,if=lo": "add lo to them"} {
		_, err := r.AddFlow(engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return func(*tile.Batch) {} }})
		if !errors.Is(err, engine.ErrConfig) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", rule, err, want)
		}
	}
}

// A packet that was kept from one port is answered during a batch of the other.
func testReplyByTheSamePort(t *testing.T, s *site) {
	r := s.start(t, func(c *engine.Config) { c.Tiles = 1 })
	var kept []tile.Kept
	r.add("udp:9000", func(b *tile.Batch) {
		for _, p := range b.Packets() {
			if k, ok := b.Keep(&p); ok {
				kept = append(kept, k)
			}
		}
		if len(kept) == 2 {
			for i := range kept {
				if err := b.Reply(&kept[i].Packet, kept[i].Payload()); err != nil {
					t.Error(err)
				}
			}
			tile.Release(kept...)
		}
	})
	s.other.answers(t)
	s.other.send(t, fromOtherPeer(9000, "first"))
	r.awaitStats("the first packet", func(s engine.Stats) bool { return s.Delivered == 1 })
	second := spec{Payload: []byte("second")}.Build()
	s.wire.inject(t, second)
	if got, want := path(s.awaitSent(t, 1)[0], false), path(second, true); got != want {
		t.Errorf("sent %s, want %s", got, want)
	}
	testutil.Eventually(t, "an answer on the other port", func() bool { return s.other.answers(t) == 1 })
	if stats := r.stop(); stats.Sent != 2 || s.card != nil && (stats.Ports[0].Sent != 1 || stats.Ports[1].Sent != 1) {
		t.Errorf("sent %d: %+v", stats.Sent, stats.Ports)
	}
}

func testSendByTheRoutedPort(t *testing.T, s *site) {
	r := s.start(t, nil)
	f := r.record("udp:9000,if=" + s.cfg.Interface)
	for port, to := range []netip.AddrPort{at(otherPeer, 1000), at(peer4, 1000)} {
		s.peer.receive(t, to)
		sent, others := 0, r.Stats().Ports[1-port].Sent
		r.awaitStats("a send by the ring", func(stats engine.Stats) bool {
			if stats.Ports[port].Sent > 0 {
				return true
			}
			sent += testutil.Must(f.Send(engine.Message{Addr: to, Payload: []byte("routed")}))
			return false
		})
		if got := s.peer.await(t, to, sent); len(got) != sent || r.Stats().Ports[1-port].Sent != others && port == 0 {
			t.Errorf("%v got %d of %d: %+v", to, len(got), sent, r.Stats().Ports)
		}
	}
}

// underTraffic runs work while numbered datagrams arrive for a port, and returns
// how they must have been delivered.
func (s *site) underTraffic(t *testing.T, r *rig, rule string, work func()) (want []delivery) {
	frames, each := stream(rule, spec{}, 50)
	stop := make(chan struct{})
	var traffic sync.WaitGroup
	traffic.Go(func() {
		for {
			s.wire.inject(t, frames...)
			want = append(want, each...)
			for r.Stats().Received+200 < uint64(len(want)) && !isClosed(stop) { // so that no ring overflows
				time.Sleep(time.Millisecond)
			}
			if time.Sleep(time.Millisecond); isClosed(stop) {
				return
			}
		}
	})
	defer traffic.Wait()
	defer close(stop)
	work()
	return
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func testOnePortIsLost(t *testing.T, s *site) {
	r := s.start(t, nil, "udp:9000")
	want := s.underTraffic(t, r, "udp:9000", func() {
		s.other.remove()
		if s.bypasses() {
			if e := r.awaitEvent(engine.DeviceLost); e.Interface != s.other.name {
				t.Errorf("%+v", e)
			}
			r.awaitStats("one port to be lost", func(s engine.Stats) bool {
				return s.Degraded && s.Ports[0].State == engine.PortLost && s.Ports[1].State == engine.PortActive
			})
		} else {
			r.awaitEvent(engine.LinkDown)
		}
		r.record("udp:9001") // which the lost port must steer on its return
		s.other.restore()
		r.awaitStats("both ports to work", func(s engine.Stats) bool { return !s.Degraded && s.Ports[0].LinkUp })
	})
	r.expect(want...)
	for port, rule := range map[uint16]string{9000: "udp:9000", 9001: "udp:9001"} {
		d := fromOtherPeer(port, "back")
		s.other.send(t, d)
		r.expect(d.delivery(rule))
	}
	stats := r.stop()
	if sum(stats.Drops) != 0 || s.bypasses() && (stats.Ports[0].Received != 2 || stats.Ports[1].Received != uint64(len(want))) {
		t.Errorf("%d were sent to the port that stayed: %+v, drops %v", len(want), stats.Ports, stats.Drops)
	}
}
