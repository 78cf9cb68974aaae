package mlx5

import (
	"cmp"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const innerHash = uverbs.HashInner | uverbs.HashUDP

// Rules of one priority that overlap have no order, so catch-alls come second.
// The priority after each is for its stand-ins; see rebuildRSS.
const (
	priorityExact    = 0
	priorityCatchAll = 2
)

// A rule is one of the card's. A flow needs several, and flows may share one.
type rule struct {
	match    uverbs.Match
	hash     uint64
	priority uint16
	// The kernel ignores a multicast rule's priority (flow_is_multicast_only).
	multicast bool
}

func familyHash(v6 bool) uint64 {
	if v6 {
		return uverbs.HashIPv6
	}
	return uverbs.HashIPv4
}

// SetScope implements [backend.Device].
func (d *Device) SetScope(scope *backend.Scope) error { return d.steering.SetScope(scope) }

// Add implements [backend.Device].
func (d *Device) Add(rules []flow.Rule) error { return d.steering.Add(rules) }

// Remove implements [backend.Device].
func (d *Device) Remove(rules []flow.Rule) error { return d.steering.Remove(rules) }

// A flowTable is the card's [backend.SteeringTable].
//
// Rules that overlap deliver a packet once, since the card stops at the first
// match. Only equal matches are merged and deliver to each of their queue pairs
// (add_rule_fg), and equal matches here are one rule with several users.
type flowTable struct{ *Device }

func (t flowTable) RuleEntries(f flow.Rule, scope *backend.Scope) (rules []rule) {
	for _, target := range scope.Targets(f) {
		rules = append(rules, t.rulesFor(f, target)...)
	}
	return rules
}

func (flowTable) ScopeEntries(*backend.Scope) []rule { return nil }

func (t flowTable) Insert(r rule) error { return t.createRule(&t.rssTable, r) }

func (t flowTable) Delete(r rule) error { return t.destroyRule(&t.rssTable, r) }

func (d *Device) createRule(s *rssTable, r rule) error {
	handle, err := d.verbs.CreateFlow(s.qps[r.hash], r.match, r.priority, d.tag)
	if err != nil {
		return withFix(err)
	}
	s.rules[r] = handle
	return nil
}

func (d *Device) destroyRule(s *rssTable, r rule) error {
	handle, installed := s.rules[r]
	if !installed { // a repair failed halfway
		return nil
	}
	if err := d.verbs.DestroyFlow(handle); err != nil {
		return withFix(err)
	}
	delete(s.rules, r)
	return nil
}

// setRules creates the new rules before it destroys the old. It goes on after a
// failure to destroy one, and returns the first error.
func (d *Device) setRules(s *rssTable, wanted map[rule]bool) (first error) {
	for r := range wanted {
		if _, installed := s.rules[r]; installed {
			continue
		}
		if err := d.createRule(s, r); err != nil {
			return err
		}
	}
	for r := range s.rules {
		if !wanted[r] {
			first = cmp.Or(first, d.destroyRule(s, r))
		}
	}
	return first
}

func (d *Device) rulesFor(f flow.Rule, t backend.Target) []rule {
	ethernet := uverbs.Match{}.Ethernet(t.MAC, t.VLAN)
	outerHash := familyHash(t.V6)
	multicast := t.MAC[0]&1 != 0
	if f.Tunnel == flow.NoTunnel {
		return []rule{{ethernet.IP(t.V6, t.Src, t.Dst, 0).UDP(f.Port), outerHash | uverbs.HashUDP, priorityExact, multicast}}
	}
	if !d.seesInsideGRE() {
		return []rule{{ethernet.IP(t.V6, t.Src, t.Dst, packet.ProtoGRE), outerHash, priorityCatchAll, multicast}}
	}
	outer := ethernet.IP(t.V6, t.Src, t.Dst, 0)
	if f.Tunnel == flow.ERSPAN { // the card cannot see past an ERSPAN header
		return []rule{
			{outer.GRE(packet.TypeERSPAN, 0, false), outerHash, priorityExact, multicast},
			{outer.GRE(packet.TypeERSPANIII, 0, false), outerHash, priorityExact, multicast},
		}
	}
	var rules []rule
	for v6, etherType := range map[bool]uint16{false: packet.TypeIPv4, true: packet.TypeIPv6} {
		for _, protocol := range []uint16{etherType, packet.TypeEthernet} {
			gre := outer.GRE(protocol, f.Key, f.HasKey)
			hash := innerHash | familyHash(v6)
			if f.Everything {
				rules = append(rules, rule{gre.IP(v6, netip.Prefix{}, netip.Addr{}, 0), hash, priorityExact, multicast})
			} else if backend.InFamily(v6, f.Addr, f.Src.Addr()) {
				rules = append(rules, rule{gre.IP(v6, f.Src, backend.Specific(f.Addr), 0).UDP(f.Port), hash, priorityExact, multicast})
			}
		}
	}
	if f.Everything {
		rules = append(rules, rule{outer.GRE(0, f.Key, f.HasKey), outerHash, priorityCatchAll, multicast})
	}
	return rules
}

// widen returns a rule as widely as a card steers it.
func widen(f flow.Rule, seesInsideGRE bool) []flow.Rule {
	gre := flow.Rule{Tunnel: flow.GRE, Everything: true}
	erspan := flow.Rule{Tunnel: flow.ERSPAN, Everything: true}
	switch {
	case f.Tunnel != flow.NoTunnel && !seesInsideGRE:
		return []flow.Rule{gre, erspan}
	case f.Tunnel == flow.ERSPAN:
		return []flow.Rule{erspan}
	}
	return []flow.Rule{f}
}
