package conformance

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// Frames for the sinks reach the wire, and no host takes them.
var sink4, sink6 = addrPort("198.18.0.98:2055"), addrPort("[fd00::98]:2055")

func setSinks(t *testing.T, mac string) {
	for _, sink := range []netip.AddrPort{sink4, sink6} {
		testutil.Sh(t, fmt.Sprintf("ip neighbour replace %v lladdr %s dev eth0", sink.Addr(), mac))
	}
}

func addSinks(t *testing.T) {
	setSinks(t, "02:00:00:00:00:98")
	t.Cleanup(func() {
		testutil.Sh(t, fmt.Sprintf("ip neighbour delete %v dev eth0 && ip neighbour delete %v dev eth0", sink4.Addr(), sink6.Addr()))
	})
}

// A datagram is the innermost one of a frame, as gopacket reads it.
type datagram struct {
	mac         string
	src, dst    netip.AddrPort
	ttl, tos    uint8
	mayFragment bool
	id          uint16
	payload     string
}

func readDatagram(frame []byte) (d datagram) {
	var ends gopacket.Flow
	for _, layer := range decode(frame).Layers() {
		switch l := layer.(type) {
		case *layers.Ethernet:
			d.mac = l.DstMAC.String()
		case *layers.IPv4:
			ends, d.ttl, d.tos = l.NetworkFlow(), l.TTL, l.TOS
			d.mayFragment, d.id = l.Flags&layers.IPv4DontFragment == 0, l.Id
		case *layers.IPv6:
			ends, d.ttl, d.tos = l.NetworkFlow(), l.HopLimit, l.TrafficClass
		case *layers.UDP:
			d.src = at(netip.MustParseAddr(ends.Src().String()), uint16(l.SrcPort))
			d.dst = at(netip.MustParseAddr(ends.Dst().String()), uint16(l.DstPort))
			d.payload = string(l.Payload)
			return d
		}
	}
	return d
}

// withTOS changes a frame that has no tag, option or tunnel.
func withTOS(frame []byte, tos uint8) []byte {
	ip := frame[packet.EthernetSize:]
	if ip[0]>>4 == 6 {
		ip[0], ip[1] = 0x60|tos>>4, tos<<4
		return frame
	}
	ip[1], ip[10], ip[11] = tos, 0, 0
	sum := ^packet.Fold(packet.Sum(ip[:packet.IPv4Size], 0))
	ip[10], ip[11] = byte(sum>>8), byte(sum)
	return frame
}

// awaitUnsent forwards a probe until it meets the given fate, and discards the frames.
func (s *site) awaitUnsent(t *testing.T, r *rig, to *tile.Destination, probe spec, want tile.Unsent) {
	t.Helper()
	fates, before := make(chan tile.Unsent, 1), to.Stats().Sent
	probe.Dst = at(probe.Filled().Dst.Addr(), 9009)
	f := r.add("udp:9009", func(b *tile.Batch) { fates <- b.Forward(to, tile.All) })
	sent := 0
	testutil.Eventually(t, fmt.Sprintf("a probe to be %+v", want), func() bool {
		s.wire.inject(t, probe.Build())
		fate := <-fates
		sent += 1 - fate.All().Len()
		return fate == want
	})
	testutil.Check(t, f.Close())
	s.awaitSent(t, sent)
	if got := to.Stats(); got.Sent-before != uint64(sent) {
		t.Fatalf("%d probes left, but %+v after %d", sent, got, before)
	}
}

func testForward(t *testing.T, s *site) {
	addSinks(t)
	r := s.start(t, shortLaps)
	if s.sendsDirectly(r) {
		s.forwardEveryKind(t, r)
		s.forwardWhileThingsChange(t, r)
	}
}

// forwardEveryKind copies each packet to one destination, and sends it in place to another.
func (s *site) forwardEveryKind(t *testing.T, r *rig) {
	group := addrPort("239.1.2.3:2055")
	var all [][]byte
	for n, pair := range [][2]tile.DestinationConfig{
		{{Addr: sink4, TTL: 9, DSCP: 46}, {Addr: sink4, KeepSource: true, KeepDSCP: true}},
		{{Addr: sink4, KeepSource: true}, {Addr: group, Interface: "eth0", Source: at(host4, 7)}},
		{{Addr: sink6, KeepDSCP: true}, {Addr: sink6, KeepSource: true, TTL: 200, DSCP: 10}},
		{{Addr: sink4, MTU: 1400}, {Addr: sink6}},
	} {
		var to [2]*tile.Destination
		for i := range pair {
			pair[i].BypassOnly = true
			to[i] = testutil.Must(tile.NewDestination(pair[i]))
			s.awaitUnsent(t, r, to[i], spec{Dst: at(hostFor(pair[i].Addr), 9)}, tile.Unsent{})
		}
		var k keeper
		var flows []*engine.Flow
		for _, rule := range []string{"udp:9000", "gre/udp:9000"} {
			flows = append(flows, r.add(rule, func(b *tile.Batch) {
				k.keepOne(b)
				first := b.Packets()[0]
				if unsent := b.Forward(to[0], tile.All).All() | b.ForwardInPlace(to[1], tile.All).All(); unsent != 0 {
					t.Errorf("unsent: %b", unsent)
				}
				expectUsedUp(t, b, first)
				if again := b.ForwardInPlace(to[1], tile.All); again.Unreachable.Len() != len(b.Packets()) {
					t.Errorf("forwarding twice: %+v", again)
				}
			}))
		}
		specs := s.kinds()
		if n == 0 {
			specs = append(specs, laps()...)
		}
		var frames [][]byte
		var got, want []string
		for i, k := range specs {
			k = k.Filled()
			encap, keepsSource := encapOf[k.Tunnel], pair[0].KeepSource || pair[1].KeepSource
			if k.Tunnel != testframe.None && encap != tile.EncapGRE && encap != tile.EncapGREEthernet ||
				len(k.Payload) > 1300 || keepsSource && k.Src.Addr().Is4() != pair[0].Addr.Addr().Is4() {
				continue
			}
			frame := k.Build()
			if k.Tunnel == testframe.None && k.VLANs == nil && !k.Options {
				frame = withTOS(frame, uint8(0xb7+i))
			}
			frames = append(frames, frame)
			want = append(want, fmt.Sprint(forwarded(frame, pair[0])), fmt.Sprint(forwarded(frame, pair[1])))
		}
		sent, ids := s.exchange(t, frames, 2), map[uint16]bool{}
		for _, frame := range sent {
			d := readDatagram(frame)
			ids[d.id], d.id = true, 0
			got = append(got, fmt.Sprint(d))
		}
		expectSame(t, got, want)
		if n == 0 && len(ids) < len(frames)/4 { // each tile counts by itself
			t.Errorf("%d packets that may be fragmented have %d identifications", len(frames), len(ids))
		}
		for _, f := range flows {
			testutil.Check(t, f.Close())
		}
		for _, d := range to {
			if got := d.Stats(); got != (tile.DestinationStats{Sent: uint64(len(frames)) + 1}) {
				t.Errorf("%+v, for a probe and %d packets", got, len(frames))
			}
		}
		k.check(t)
		all = append(all, sent...)
	}
	s.judgeChecksums(t, all)
}

func hostFor(to netip.AddrPort) netip.Addr {
	if to.Addr().Is4() {
		return host4
	}
	return host6
}

// forwarded returns what a configuration should make of a frame.
func forwarded(frame []byte, c tile.DestinationConfig) datagram {
	in := readDatagram(frame)
	out := datagram{
		mac: "02:00:00:00:00:98", src: at(hostFor(c.Addr), 9000), dst: c.Addr, ttl: 64, tos: c.DSCP << 2,
		mayFragment: c.Addr.Addr().Is4() && (c.KeepSource || c.MTU > 0), payload: in.payload,
	}
	if c.Addr.Addr().IsMulticast() {
		out.mac, out.ttl = "01:00:5e:01:02:03", 1
	}
	if c.TTL != 0 {
		out.ttl = c.TTL
	}
	if c.Source.IsValid() {
		out.src = c.Source
	}
	if c.KeepSource {
		out.src = in.src
	}
	if c.KeepDSCP {
		out.tos = in.tos &^ 3
	}
	return out
}

// forwardWhileThingsChange checks each cause of a packet left unsent, and that a
// destination follows its neighbour.
func (s *site) forwardWhileThingsChange(t *testing.T, r *rig) {
	ring := func(c tile.DestinationConfig) *tile.Destination {
		c.BypassOnly = true
		return testutil.Must(tile.NewDestination(c))
	}
	to := ring(tile.DestinationConfig{Addr: sink4, KeepSource: true, MTU: 600})
	s.awaitUnsent(t, r, to, spec{Payload: make([]byte, 600-28)}, tile.Unsent{})
	s.awaitUnsent(t, r, to, spec{Payload: make([]byte, 600-27)}, tile.Unsent{TooLarge: 1})
	s.awaitUnsent(t, r, to, spec{Dst: at(host6, 9)}, tile.Unsent{NoRoute: 1})
	s.awaitUnsent(t, r, ring(tile.DestinationConfig{Addr: at(host4, 2055)}), spec{}, tile.Unsent{NoRoute: 1})

	var sent atomic.Int64
	r.add("udp:9000", func(b *tile.Batch) {
		if b.ForwardInPlace(to, tile.All).All() == 0 {
			sent.Add(1)
		}
	})
	setSinks(t, "02:00:00:00:00:97")
	testutil.Eventually(t, "the neighbour's new MAC", func() bool {
		return readDatagram(s.exchange(t, [][]byte{spec{}.Build()}, 1)[0]).mac == "02:00:00:00:00:97"
	})
	r.awaitStats("the counts", func(engine.Stats) bool { return to.Stats() == tile.DestinationStats{Sent: uint64(sent.Load()) + 1} })

	testutil.Sh(t, fmt.Sprintf("ip neighbour replace %v nud failed dev eth0", sink4.Addr()))
	s.awaitUnsent(t, r, to, spec{}, tile.Unsent{Unreachable: 1})
	setSinks(t, "02:00:00:00:00:98")
	s.awaitUnsent(t, r, to, spec{}, tile.Unsent{})
}

// testDestination has a plain destination, which every back end must serve.
func testDestination(t *testing.T, s *site) {
	r := s.start(t, nil)
	collector, local := at(peer4, 2005), addrPort("127.0.0.1:2005")
	s.peer.receive(t, collector)
	conn := listen(t, local)
	far := testutil.Must(tile.NewDestination(tile.DestinationConfig{Addr: collector}))
	near := testutil.Must(tile.NewDestination(tile.DestinationConfig{Addr: local}))
	f := r.add("udp:9000", func(b *tile.Batch) {
		for _, p := range b.Packets() {
			for range 3 {
				testutil.Check(t, b.SendTo(far, p.Payload()))
			}
		}
		if b.SendTo(near, make([]byte, 65508)) == nil || b.Forward(near, tile.All).All()|b.ForwardInPlace(far, tile.All).All() != 0 {
			t.Error("a payload met the wrong fate")
		}
	})
	sizes := []int{0, 1, 15, 16, 18, 32, 33, 1472, 1473, 30000, 17, 31, 200}
	for _, size := range sizes {
		payload := make([]byte, size)
		for i := range payload {
			payload[i] = byte(i + size)
		}
		s.peer.send(t, Datagram{at(peer4, 2006), at(host4, 9000), payload})
		for _, d := range s.peer.await(t, collector, 4) {
			if d.Remote != at(host4, 9000) || !bytes.Equal(d.Payload, payload) {
				t.Fatalf("for %d bytes the collector got %d from %v", size, len(d.Payload), d.Remote)
			}
		}
		expectRead(t, conn, payload)
	}
	testutil.Check(t, f.Close())
	n := uint64(len(sizes))
	if far.Stats() != (tile.DestinationStats{Sent: 4 * n}) || near.Stats() != (tile.DestinationStats{Sent: n, Dropped: n}) {
		t.Errorf("for %d packets: %+v and %+v", n, far.Stats(), near.Stats())
	}
}

// testForwardAcrossPorts has packets that came to one port leave by the other's ring.
func testForwardAcrossPorts(t *testing.T, s *site) {
	r := s.start(t, func(c *engine.Config) {
		shortLaps(c)
		c.Tiles = 1 // the other port has one queue, and so a ring for one tile
	})
	if !s.sendsDirectly(r) {
		return
	}
	collector := at(otherPeer, 2007)
	s.peer.receive(t, collector)
	to := testutil.Must(tile.NewDestination(tile.DestinationConfig{Addr: collector, BypassOnly: true}))
	var taken atomic.Int64
	f := r.add("udp:9000", func(b *tile.Batch) {
		n := len(b.Packets())
		taken.Add(int64(n - b.ForwardInPlace(to, tile.All).All().Len()))
	})
	testutil.Eventually(t, "the route", func() bool {
		s.wire.inject(t, spec{Payload: []byte("probe")}.Build())
		return taken.Load() > 0
	})
	var got, want []string
	for part := range slices.Chunk(laps()[:600], 50) {
		for _, k := range part {
			s.wire.inject(t, k.Build())
			want = append(want, string(k.Payload))
		}
		for len(got) < len(want) {
			for _, d := range s.peer.await(t, collector, 1) {
				if string(d.Payload) != "probe" {
					got = append(got, string(d.Payload))
				}
			}
		}
	}
	expectSame(t, got, want)
	testutil.Check(t, f.Close())
	if stats, n := r.stop(), uint64(taken.Load()); to.Stats().Sent != n || stats.Ports[0].Sent != n {
		t.Errorf("%d were taken: %+v, and by port %+v", n, to.Stats(), stats.Ports)
	}
}
