package mlx5

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const innerHash = uverbs.HashInner | uverbs.HashUDP

// Rules of one priority that overlap have no order, so catch-alls come second.
// The priority after each is for its stand-ins; see respread.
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

// Steer implements [backend.Device]. New rules go in before old ones come out.
func (d *Device) Steer(flows []flow.Rule, scope *backend.Scope) error {
	old := d.steered
	// The usual change is one flow more, which need not cost as much as all of them.
	extends := old.exact && old.scope.Equal(scope) && len(flows) >= len(old.flows) && slices.Equal(flows[:len(old.flows)], old.flows)
	var err error
	if extends {
		err = d.addRules(&d.spread, d.rulesOf(flows[len(old.flows):], scope))
	} else {
		err = d.setRules(&d.spread, d.rulesOf(flows, scope))
	}
	if err == nil {
		d.steered = steering{append(old.flows[:0], flows...), scope, true}
		return nil
	}
	d.steered.exact = false
	return errors.Join(err, d.setRules(&d.spread, d.rulesOf(old.flows, old.scope)))
}

// A steering is the arguments of the last Steer that succeeded.
type steering struct {
	flows []flow.Rule
	scope *backend.Scope
	exact bool // none has failed since, which can leave other rules behind
}

func (d *Device) rulesOf(flows []flow.Rule, scope *backend.Scope) map[rule]bool {
	rules := map[rule]bool{}
	for _, f := range flows {
		for _, target := range scope.Targets(f) {
			for _, r := range d.rulesFor(f, target) {
				rules[r] = true
			}
		}
	}
	return rules
}

func (s *spread) installed() map[rule]bool {
	rules := make(map[rule]bool, len(s.rules))
	for r := range s.rules {
		rules[r] = true
	}
	return rules
}

func (d *Device) addRules(s *spread, wanted map[rule]bool) error {
	for r := range wanted {
		if _, installed := s.rules[r]; installed {
			continue
		}
		handle, err := d.verbs.CreateFlow(s.hashers[r.hash], r.match, r.priority, d.tag)
		if err != nil {
			return withFix(err)
		}
		s.rules[r] = handle
	}
	return nil
}

// setRules goes on removing after a failure to remove, and returns the first error.
func (d *Device) setRules(s *spread, wanted map[rule]bool) (first error) {
	if err := d.addRules(s, wanted); err != nil {
		return err
	}
	for r, handle := range s.rules {
		if wanted[r] {
			continue
		}
		if err := d.verbs.DestroyFlow(handle); err == nil {
			delete(s.rules, r)
		} else if first == nil {
			first = withFix(err)
		}
	}
	return first
}

func (d *Device) rulesFor(f flow.Rule, t backend.Target) []rule {
	ethernet, outerHash, multicast := uverbs.Match{}.Ethernet(t.MAC, t.VLAN), familyHash(t.V6), t.MAC[0]&1 != 0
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
			gre, hash := outer.GRE(protocol, f.Key, f.HasKey), innerHash|familyHash(v6)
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

// Claim returns the rule as widely as this card steers it, so that other
// processes can be kept off all of that traffic.
func (d *Device) Claim(f flow.Rule) []flow.Rule {
	gre, erspan := flow.Rule{Tunnel: flow.GRE, Everything: true}, flow.Rule{Tunnel: flow.ERSPAN, Everything: true}
	switch {
	case f.Tunnel != flow.NoTunnel && !d.seesInsideGRE():
		return []flow.Rule{gre, erspan}
	case f.Tunnel == flow.ERSPAN:
		return []flow.Rule{erspan}
	}
	return []flow.Rule{f}
}
