package conformance

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// overlays returns every shape of VXLAN and Geneve that can be answered.
func (s *site) overlays() (specs []spec) {
	for _, v := range []spec{
		{Tunnel: testframe.VXLAN}, {Tunnel: testframe.VXLAN, Key: 0xffffff, InnerVLAN: 5}, {Tunnel: testframe.VXLAN, Key: 7, Options: true},
		{Tunnel: testframe.Geneve, Key: 7}, {Tunnel: testframe.Geneve, Key: 8, GeneveOptions: 2},
		{Tunnel: testframe.GeneveIP, Key: 9}, {Tunnel: testframe.GeneveIP, GeneveOptions: 3},
	} {
		for _, v.OuterDst = range []netip.Addr{host4, host6} {
			for _, v.Dst = range []netip.AddrPort{at(host4, 9000), at(host6, 9000)} {
				for _, v.Checksum = range []bool{false, true} {
					specs = append(specs, v)
				}
			}
		}
	}
	if s.bypasses() {
		specs = append(specs, spec{Tunnel: testframe.VXLAN, VLANs: []uint16{7}}, spec{Tunnel: testframe.Geneve, VLANs: []uint16{7}})
	}
	for i := range specs {
		specs[i].Payload = fmt.Appendf(nil, "overlay %d", i)
	}
	return specs
}

func testOverlayRules(t *testing.T, s *site) {
	const vxlan, geneve, geneveIP = testframe.VXLAN, testframe.Geneve, testframe.GeneveIP
	far := addrPort("198.19.0.1:53")
	routes := []route{
		{"vxlan/udp:9000,key=1", spec{Tunnel: vxlan, Key: 1}},
		{"vxlan/udp:9000,key=0", spec{Tunnel: vxlan}},
		{"", spec{Tunnel: vxlan, Key: 3}},
		{"", spec{Tunnel: vxlan, Key: 1, Dst: at(host4, 9001)}},
		{"vxlan/udp:198.19.0.1:*,key=4,src=198.18.0.0/25", spec{Tunnel: vxlan, Key: 4, Dst: far, OuterDst: host6}},
		{"", spec{Tunnel: vxlan, Key: 4, Dst: far, Src: addrPort("198.18.0.129:1000")}},
		{"vxlan,key=5", spec{Tunnel: vxlan, Key: 5, Dst: far}},
		{"vxlan,key=6,src=fd00::1", spec{Tunnel: vxlan, Key: 6, OuterDst: host6}},
		{"", spec{Tunnel: vxlan, Key: 6}},
		{"vxlan/udp:9000,key=3,port=8472", spec{Tunnel: vxlan, Key: 3, OuterPort: 8472}},
		{"", spec{Tunnel: vxlan, Key: 1, OuterPort: 8472}},
		{"", spec{Tunnel: vxlan, Key: 1, OuterPort: 8473}},
		{"geneve/udp:[fd00::2]:9000,key=1", spec{Tunnel: geneveIP, Key: 1, Dst: at(host6, 9000), GeneveOptions: 1}},
		{"", spec{Tunnel: geneve, Key: 1}},
		{"geneve,port=7000", spec{Tunnel: geneve, Key: 2, OuterPort: 7000, OuterDst: host6}},
	}
	r := s.start(t, nil)
	for _, c := range routes {
		if c.rule != "" {
			r.record(c.rule)
		}
	}
	s.expectRoutes(t, r, routes)
}

func testWholeOverlays(t *testing.T, s *site) {
	const carriedAt, protocolAt, protocolTCP = 50, 50 + 14 + 9, 6
	r := s.start(t, nil, "vxlan", "geneve")
	for rule, k := range map[string]spec{"vxlan": {Tunnel: testframe.VXLAN, Key: 3}, "geneve": {Tunnel: testframe.Geneve, Key: 4}} {
		tcp := edit(k, protocolAt, protocolTCP)
		s.wire.inject(t, k.Build(), tcp)
		r.expect(deliveryOf(rule, k),
			delivery{flow: rule, src: at(peer4, 0), dst: at(host4, 0), encap: encapOf[k.Tunnel], key: k.Key, notUDP: true, payload: string(tcp[carriedAt:])})
	}
}

// testOverlayPortIsShared has a tunnel as an exception to a plain rule for its port.
func testOverlayPortIsShared(t *testing.T, s *site) {
	const payloadAt4, payloadAt6 = 42, 62
	r := s.start(t, allowOverlap, "udp:4789")
	for outer, payloadAt := range map[netip.Addr]int{host4: payloadAt4, host6: payloadAt6} {
		k := spec{Tunnel: testframe.VXLAN, Key: 1, OuterDst: outer, OuterSrcPort: 50000, Checksum: true}.Filled()
		other := k
		other.Key = 2
		plain := func(k spec) delivery {
			return delivery{flow: "udp:4789", src: at(k.OuterSrc, 50000), dst: at(outer, 4789), payload: string(k.Build()[payloadAt:])}
		}
		f := r.record("vxlan,key=1")
		s.wire.inject(t, k.Build(), other.Build())
		r.expect(deliveryOf("vxlan,key=1", k), plain(other))
		testutil.Check(t, f.Close())
		s.wire.inject(t, k.Build())
		r.expect(plain(k))
	}
}

func testMirroredTags(t *testing.T, s *site) {
	r := s.startForAllKinds(t)
	var routes []route
	for _, k := range []spec{
		{MPLS: []uint32{100}}, {MPLS: []uint32{100, 200, 300}, InnerVLAN: 5, Dst: at(host6, 9000)},
		{VendorTag: testframe.VNTag}, {VendorTag: testframe.CiscoTimeTag, InnerVLAN: 5},
	} {
		for _, k.Tunnel = range []testframe.Tunnel{testframe.GREEthernet, testframe.ERSPAN2, testframe.VXLAN, testframe.Geneve} {
			// A card that matches the inner port finds none, and leaves the frame to a kernel.
			if s.peer != nil || k.Tunnel != testframe.GREEthernet || r.Info().Features["gre_offload"] != "true" {
				routes = append(routes, route{ruleOf[encapOf[k.Tunnel]], k})
			}
		}
	}
	s.expectRoutes(t, r, routes)
}

func testBadOverlays(t *testing.T, s *site) {
	const innerIPAt, innerPayloadAt = 64, 92
	r := s.startForAllKinds(t)
	k := spec{Tunnel: testframe.VXLAN, Payload: slices.Repeat([]byte("x"), 30)}
	s.wire.inject(t, flip(k, innerIPAt+8), flip(k, innerPayloadAt), k.Build())
	r.expect(deliveryOf(ruleOf[tile.EncapVXLAN], k))
	r.awaitStats("the drops", func(s engine.Stats) bool { return sum(s.Drops) >= 2 })
	if got := r.stop().Drops; got["bad_ip_checksum"] != 1 || got["bad_udp_checksum"] != 1 || sum(got) != 2 {
		t.Errorf("drops %v", got)
	}
}
