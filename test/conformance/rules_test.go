package conformance

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// A route is a packet, and the rule that must take it; none if that is empty.
type route struct {
	rule string
	spec spec
}

// expectRoutes sends each route's packet once.
func (s *site) expectRoutes(t *testing.T, r *rig, routes []route) {
	t.Helper()
	var frames [][]byte
	var want []delivery
	for i, c := range routes {
		c.spec.Payload = fmt.Appendf(nil, "%d", i)
		frames = append(frames, c.spec.Build())
		if c.rule != "" {
			want = append(want, deliveryOf(c.rule, c.spec))
		}
	}
	s.wire.inject(t, frames...)
	r.expect(want...)
}

// recordEach adds one flow, whose packets are recorded under the rules that they met.
func (r *rig) recordEach(texts ...string) *engine.Flow {
	r.t.Helper()
	var rules []flow.Rule
	for _, text := range texts {
		rules = append(rules, flow.MustParse(text))
	}
	handler := r.recorderOf(func(b *tile.Batch, p *tile.Packet) string { return texts[b.Rule(p)] })
	f, err := r.AddFlow(engine.FlowConfig{Rules: rules, NewHandler: func(int) tile.Handler { return handler }})
	testutil.Check(r.t, err)
	return f
}

func allowOverlap(c *engine.Config) { c.Overlap = engine.OverlapSpecific }

func testRanges(t *testing.T, s *site) {
	const plain, narrow, inGRE, inVXLAN = "udp:5119-5260", "udp:[fd00::2]:6001-6002", "gre/udp:100-60000", "vxlan/udp:5000-5010"
	r := s.start(t, nil, plain, narrow, inGRE, inVXLAN)
	var routes []route
	for _, c := range []struct {
		rule        string
		first, last uint16
		base        spec
	}{
		{plain, 5119, 5260, spec{Dst: at(host4, 1)}},
		{plain, 5119, 5260, spec{Dst: at(host6, 1)}},
		{narrow, 6001, 6002, spec{Dst: at(host6, 1)}},
		{inGRE, 100, 60000, spec{Dst: at(host4, 1), Tunnel: testframe.GRE}},
		{inVXLAN, 5000, 5010, spec{Dst: at(host6, 1), Tunnel: testframe.VXLAN}},
	} {
		for _, port := range []uint16{c.first - 1, c.first, c.first + 1, c.first + (c.last-c.first)/2, c.last, c.last + 1} {
			k := route{c.rule, c.base}
			k.spec.Dst = at(c.base.Dst.Addr(), port)
			if port < c.first || port > c.last {
				k.rule = ""
			}
			routes = append(routes, k)
		}
	}
	s.expectRoutes(t, r, routes)
	if s.peer == nil {
		return
	}
	for _, port := range []uint16{5118, 5261} { // the kernel keeps the ports on either side
		other := listen(t, at(host4, port))
		s.peer.send(t, Datagram{at(peer4, 1000), at(host4, port), []byte("not ours")})
		expectRead(t, other, []byte("not ours"))
	}
}

// exporter returns one of many senders' addresses.
func exporter(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, 0, byte(10 + i)}) }

func openSockets(t *testing.T) (n int) {
	entries, err := os.ReadDir("/proc/self/fd")
	testutil.Check(t, err)
	for _, e := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

func testExceptions(t *testing.T, s *site) {
	const all, subnet, toHost = "udp:9000", "udp:9000,src=198.18.0.224/28", "udp:[fd00::2]:9000"
	r := s.start(t, allowOverlap, all)
	cardRules := func() int {
		if s.card == nil {
			return 0
		}
		return s.card.Rules()
	}
	sockets, rules := openSockets(t), cardRules()
	exceptions := []string{subnet, toHost}
	routes := []route{{all, spec{}}, {subnet, spec{Src: addrPort("198.18.0.225:1000")}}, {toHost, spec{Dst: at(host6, 9000)}}}
	for i := range 200 {
		rule := fmt.Sprint("udp:9000,src=", exporter(i))
		exceptions = append(exceptions, rule)
		if s.card == nil { // a card needs a rule for an address that the host lacks, but nothing needs a socket
			exceptions = append(exceptions, fmt.Sprintf("udp:198.19.0.%d:9000", i))
		}
		routes = append(routes, route{rule, spec{Src: at(exporter(i), 1000)}})
	}
	f := r.recordEach(exceptions...)
	s.expectRoutes(t, r, routes)
	// Reading the links takes a socket for a moment.
	testutil.Eventually(t, "the exceptions to hold no socket", func() bool { return openSockets(t) <= sockets })
	if got := cardRules(); got != rules {
		t.Errorf("the card has %d rules, and had %d without the exceptions", got, rules)
	}
	testutil.Check(t, f.Close())
	for i := range routes {
		routes[i].rule = all
	}
	s.expectRoutes(t, r, routes)
}

func testExceptionsOutliveTheirRule(t *testing.T, s *site) {
	const bySource, byAddress = "udp:9000,src=198.18.0.10", "udp:[fd00::2]:9000"
	r := s.start(t, allowOverlap)
	all := r.record("udp:9000")
	r.recordEach(bySource, byAddress)
	testutil.Check(t, all.Close())
	s.expectRoutes(t, r, []route{{"", spec{}}, {bySource, spec{Src: at(exporter(0), 1000)}}, {byAddress, spec{Dst: at(host6, 9000)}}})
	if s.peer != nil {
		listen(t, addrPort("[::1]:9000"))
	}
}

func testManyRules(t *testing.T, s *site) {
	routes := []route{
		{"udp:9001", spec{Dst: at(host6, 9001)}},
		{"udp:9002-9004", spec{Dst: at(host4, 9003)}},
		{"gre/udp:9000,key=1", spec{Tunnel: testframe.GRE, Key: 1}},
		{"erspan", spec{Tunnel: testframe.ERSPAN2}},
		{"vxlan/udp:9000,key=1", spec{Tunnel: testframe.VXLAN, Key: 1}},
		{"vxlan/udp:9000,key=2", spec{Tunnel: testframe.VXLAN, Key: 2}},
		{"geneve", spec{Tunnel: testframe.GeneveIP, Key: 2}},
		{"udp:9000,src=fd00::/64", spec{Dst: at(host6, 9000)}},
	}
	for i := range 100 {
		routes = append(routes, route{fmt.Sprint("udp:9000,src=", exporter(i)), spec{Src: at(exporter(i), 1000)}})
	}
	var rules []string
	for _, c := range routes {
		rules = append(rules, c.rule)
	}
	r := s.start(t, nil)
	r.recordEach(rules...)
	s.expectRoutes(t, r, append(routes, route{"", spec{}}))
}

// testPlacement has two feeds, and their fragments, meet on one tile.
func testPlacement(t *testing.T, s *site) {
	r := s.start(t, nil)
	chosen := s.cfg.Tiles - 1
	var mu sync.Mutex
	tiles := map[int]bool{}
	add := func(rule string, on int) error {
		_, err := r.AddFlow(engine.FlowConfig{Rule: flow.MustParse(fmt.Sprint(rule, ",tile=", on)), NewHandler: func(id int) tile.Handler {
			record := r.recorder(rule)
			return func(b *tile.Batch) {
				mu.Lock()
				tiles[id] = true
				mu.Unlock()
				record(b)
			}
		}})
		return err
	}
	if s.cfg.Backend == engine.AFXDP && chosen > 0 {
		if err := add("udp:9000", chosen); err == nil || !strings.Contains(err.Error(), "ethtool -L") {
			t.Errorf("a tile that lacks some of the queues: %v", err)
		}
		if s.queues > 1 {
			return
		}
		chosen = 0
	}
	for rule, base := range map[string]spec{
		"udp:9000": {}, "udp:[fd00::2]:9001": {Dst: at(host6, 9001)},
		"udp:239.1.1.1:9002": {Src: at(peer4, 1), Dst: addrPort("239.1.1.1:9002"), DstMAC: groupMAC(addrPort("239.1.1.1:1").Addr())},
		"gre/udp:9000":       {Tunnel: testframe.GRE}, "vxlan": {Tunnel: testframe.VXLAN},
	} {
		testutil.Check(t, add(rule, chosen))
		frames, want := stream(rule, base, 50)
		s.wire.inject(t, frames...)
		r.expect(want...)
	}
	for port := uint16(1000); s.peer != nil && port < 1008; port++ {
		fragmented := Datagram{at(peer4, port), at(host4, 9000), make([]byte, 4000)}
		s.peer.send(t, fragmented)
		r.expect(fragmented.delivery("udp:9000"))
	}
	r.stop()
	if len(tiles) != 1 || !tiles[chosen] {
		t.Errorf("tiles %v got packets, want only %d", tiles, chosen)
	}
}
