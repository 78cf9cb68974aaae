package main

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

var ruleBenchmarks = []benchmark{
	{"rule_family", false, ruleRow(1.3, receiveJob{rule: func(r *flow.Rule, _ *testframe.Spec, _ int) { r.Addr = netip.IPv4Unspecified() }})},
	{"rule_addr6", false, ruleRow(1.3, receiveJob{rule: toAddr6})},
	{"rule_src", false, ruleRow(1.3, receiveJob{rule: fromSource})},
	{"rule_vlan", false, ruleRow(1.3, receiveJob{rule: onVLAN})},
	{"rule_key", false, ruleRow(1.3, receiveJob{rule: withKey, tunnel: testframe.GRE})},
	{"rule_vxlan", false, receiveJob{tunnel: testframe.VXLAN, limit: 1.3}.against(receiveJob{tunnel: testframe.GRE}, "GRE")},
	{"rule_groups1024", false, ruleRow(2.5, receiveJob{rule: toGroup, rules: 1024})},
	{"rule_src1024", false, ruleRow(2.5, receiveJob{rule: fromSource, rules: 1024})},
	{"rule_src10240", false, receiveJob{rule: fromSource, rules: 10240, limit: 2}.against(receiveJob{rule: fromSource, rules: 1024}, "1,024 sources")},
}

// ruleRow races a job against the same one with a rule that names only the port.
func ruleRow(limit float64, j receiveJob) func(*session) (result, error) {
	j.limit = limit
	return j.against(receiveJob{tunnel: j.tunnel}, "the port alone")
}

// scattered returns the nth of 65,536 addresses, which are in no order.
func scattered(first, second byte, n int) netip.Addr {
	const odd = 40503
	host := uint16(n * odd)
	return netip.AddrFrom4([4]byte{first, second, byte(host >> 8), byte(host)})
}

func fromSource(r *flow.Rule, s *testframe.Spec, n int) {
	s.Src = netip.AddrPortFrom(scattered(198, 19, n), 5000)
	r.Src = netip.PrefixFrom(s.Src.Addr(), 32)
}

func toGroup(r *flow.Rule, s *testframe.Spec, n int) {
	r.Addr = scattered(239, 1, n)
	s.Dst = netip.AddrPortFrom(r.Addr, r.Port)
}

func toAddr6(r *flow.Rule, s *testframe.Spec, _ int) {
	r.Addr = netip.MustParseAddr("fd00::2")
	s.Dst = netip.AddrPortFrom(r.Addr, r.Port)
}

func onVLAN(r *flow.Rule, s *testframe.Spec, _ int) {
	r.VLAN = 5
	s.VLANs = []uint16{r.VLAN}
}

func withKey(r *flow.Rule, s *testframe.Spec, _ int) {
	r.Key, r.HasKey = 7, true
	s.Key = r.Key
}
