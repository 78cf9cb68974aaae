package conformance

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func groupMAC(group netip.Addr) net.HardwareAddr {
	mac := packet.MACFor(group, [6]byte{})
	return mac[:]
}

func toGroup(src netip.Addr, group netip.AddrPort) spec {
	return spec{Src: at(src, 1000), Dst: group, DstMAC: groupMAC(group.Addr())}
}

// includedSources returns the senders that the kernel asks the network for, in hex.
func (s *site) includedSources(t *testing.T, group netip.Addr) (sources []string) {
	for line := range strings.Lines(strings.ReplaceAll(testutil.Sh(t, "cat /proc/net/mcfilter /proc/net/mcfilter6"), "0x", "")) {
		// The columns are index, link, group, source, includes and excludes.
		if f := strings.Fields(line); len(f) == 6 && f[1] == s.cfg.Interface && f[2] == fmt.Sprintf("%x", group.AsSlice()) && f[4] != "0" {
			sources = append(sources, f[3])
		}
	}
	slices.Sort(sources)
	return sources
}

func testSourceJoins(t *testing.T, s *site) {
	r := s.start(t, nil)
	for group, first := range map[netip.AddrPort]netip.Addr{addrPort("232.1.1.1:9000"): exporter(0), addrPort("[ff35::8000:1]:9000"): peer6.Next().Next()} {
		requireSources := func(sources ...netip.Addr) {
			t.Helper()
			var want []string
			for _, source := range sources {
				want = append(want, fmt.Sprintf("%x", source.AsSlice()))
			}
			if s.peer == nil {
				return
			}
			if got := s.includedSources(t, group.Addr()); !slices.Equal(got, want) {
				t.Errorf("%v is joined for %v, want %v", group, got, want)
			}
		}
		second, stranger := first.Next(), first.Next().Next()
		a, b := fmt.Sprintf("udp:%v,src=%v", group, first), fmt.Sprintf("udp:%v,src=%v", group, second)
		leaving := r.record(a)
		requireSources(first)
		r.record(b)
		requireSources(first, second)
		s.expectRoutes(t, r, []route{{"", toGroup(stranger, group)}, {a, toGroup(first, group)}, {b, toGroup(second, group)}})
		testutil.Check(t, leaving.Close())
		requireSources(second)
		s.expectRoutes(t, r, []route{{"", toGroup(first, group)}, {b, toGroup(second, group)}})
	}
}

func testManyGroups(t *testing.T, s *site) {
	groups := 1000
	if s.peer != nil && s.veth == nil { // an emulated processor is slow to join
		groups = 100
	}
	var rules []string
	var routes []route
	for i := range groups {
		group := at(netip.AddrFrom4([4]byte{239, 1, byte(i >> 8), byte(i)}), 9000)
		rules = append(rules, "udp:"+group.String())
		routes = append(routes, route{rules[i], toGroup(peer4, group)})
	}
	r := s.start(t, nil)
	r.recordEach(rules...)
	for part := range slices.Chunk(routes, 250) {
		s.expectRoutes(t, r, part)
	}
}

// testSharedGroups has other listeners come before the engine and after it. A bypass
// takes the wire's packets from them, so only on sockets do they all get each one.
func testSharedGroups(t *testing.T, s *site) {
	link, err := net.InterfaceByName(s.cfg.Interface)
	testutil.Check(t, err)
	for _, k := range []spec{toGroup(peer4, addrPort("239.1.1.1:9000")), toGroup(peer6, addrPort("[ff05::1:5]:9001"))} {
		k.Payload = []byte("for everyone")
		rule := "udp:" + k.Dst.String()
		join := func() *net.UDPConn {
			c, err := net.ListenMulticastUDP("udp", link, net.UDPAddrFromAddrPort(k.Dst))
			testutil.Check(t, err)
			t.Cleanup(func() { c.Close() })
			return c
		}
		before := join()
		first := s.start(t, nil, rule)
		after := join()
		second := s.start(t, func(c *engine.Config) { c.Backend, c.XDP = engine.Socket, engine.XDPOptions{} }, rule)
		s.wire.inject(t, k.Build())
		first.expect(deliveryOf(rule, k))
		if !s.bypasses() {
			second.expect(deliveryOf(rule, k))
			expectRead(t, before, k.Payload)
			expectRead(t, after, k.Payload)
		}
		testutil.Check(t, second.Close())
		second.got = nil // a card may give the kernel a copy of multicast
		first.stop()
	}
}
