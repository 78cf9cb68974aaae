package engine

import (
	"cmp"
	"iter"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// A union is overlapping rules, of which a device need steer only those that no
// other wholly covers. So exceptions to a wide rule cost the card nothing.
//
// Rules are grouped by shape. Of each shape, only one rule could cover a given
// rule, so finding a cover takes one lookup for each shape in use.
//
// A nil union is for rules that cannot overlap, and steers them all.
type union map[ruleShape]map[flow.Rule]int

// A ruleShape says which fields a rule names, and how widely.
type ruleShape struct {
	everything, anyPort bool
	firstPort, lastPort uint16 // of a range
	family, address     bool
	srcBits             int
	vlan, key, iface    bool
}

// canonical returns the one spelling of the rules that match the same packets.
func canonical(r flow.Rule) flow.Rule {
	if r.Src.Bits() == 0 && !r.Everything {
		r.Addr = cmp.Or(r.Addr, r.Src.Addr())
		r.Src = netip.Prefix{}
	}
	if r.Src.IsValid() && r.Addr.IsUnspecified() {
		r.Addr = netip.Addr{}
	}
	if r.LastPort == r.Port {
		r.LastPort = 0
	}
	return r
}

func shapeOf(r flow.Rule) ruleShape {
	s := ruleShape{
		everything: r.Everything, anyPort: r.AnyPort,
		family: r.Addr.IsUnspecified(), address: backend.Specific(r.Addr).IsValid(), srcBits: r.Src.Bits(),
		vlan: r.VLAN != 0, key: r.HasKey, iface: r.Interface != "",
	}
	if r.LastPort != 0 {
		s.firstPort, s.lastPort = r.Port, r.LastPort
	}
	return s
}

// widen returns the rule of shape s that covers r, if there can be one. It keeps
// r's tunnel and tile, as a device steers those differently.
func (s ruleShape) widen(r flow.Rule) (wide flow.Rule, ok bool) {
	wide = r
	if s.everything && !r.Everything {
		wide.Everything, wide.AnyPort = true, false
		wide.Port, wide.LastPort = 0, 0
		wide.Addr, wide.Src = netip.Addr{}, netip.Prefix{} // a whole tunnel's src= is another header's
	} else if !r.Everything {
		s.widenPorts(&wide)
		s.widenDestination(&wide)
	}
	wide.Src, _ = wide.Src.Addr().Prefix(min(s.srcBits, wide.Src.Bits()))
	if !s.vlan {
		wide.VLAN = 0
	}
	if !s.key {
		wide.Key, wide.HasKey = 0, false
	}
	if !s.iface {
		wide.Interface = ""
	}
	return wide, wide != r && shapeOf(wide) == s
}

func (s ruleShape) widenPorts(r *flow.Rule) {
	switch {
	case s.anyPort:
		r.AnyPort, r.Port, r.LastPort = true, 0, 0
	case !r.AnyPort && s.firstPort <= r.Port && max(r.Port, r.LastPort) <= s.lastPort:
		r.Port, r.LastPort = s.firstPort, s.lastPort
	}
}

// widenDestination leaves a plain rule's own address alone. A rule with no address
// takes only the host's, and that one may be a group or another host's.
func (s ruleShape) widenDestination(r *flow.Rule) {
	if named := backend.Specific(r.Addr).IsValid(); named && (s.address || r.Tunnel == flow.NoTunnel) {
		return
	}
	switch family := cmp.Or(r.Addr, r.Src.Addr()); {
	case s.family && family.Is4():
		r.Addr = netip.IPv4Unspecified()
	case s.family && family.Is6():
		r.Addr = netip.IPv6Unspecified()
	default:
		r.Addr = netip.Addr{}
	}
}

// isSteered reports whether a canonical rule is in the union, and no other covers it.
func (u union) isSteered(r flow.Rule) bool {
	if u[shapeOf(r)][r] == 0 {
		return false
	}
	for shape, rules := range u {
		if wide, ok := shape.widen(r); ok && rules[wide] > 0 {
			return false
		}
	}
	return true
}

// change adds and removes rules, and returns what devices must start and stop
// steering. To undo it, swap its arguments.
func (u union) change(add, remove []flow.Rule) (steer, unsteer []flow.Rule) {
	if u == nil {
		return add, remove
	}
	changed := union{}
	for _, r := range add {
		changed.count(canonical(r), 1)
	}
	for _, r := range remove {
		changed.count(canonical(r), -1)
	}
	wasSteered := map[flow.Rule]bool{}
	for shape, rules := range changed {
		for r := range rules {
			wasSteered[r] = u.isSteered(r)
		}
		for r := range u.coveredBy(shape, rules) {
			wasSteered[r] = u.isSteered(r)
		}
	}
	for _, rules := range changed {
		for r, n := range rules {
			u.count(r, n)
		}
	}
	for r, was := range wasSteered {
		if is := u.isSteered(r); is && !was {
			steer = append(steer, r)
		} else if was && !is {
			unsteer = append(unsteer, r)
		}
	}
	return steer, unsteer
}

// coveredBy yields the rules that any of some rules of one shape covers.
func (u union) coveredBy(shape ruleShape, wide map[flow.Rule]int) iter.Seq[flow.Rule] {
	return func(yield func(flow.Rule) bool) {
		for other, rules := range u {
			if !shape.mayCover(other) {
				continue
			}
			for r := range rules {
				if cover, ok := shape.widen(r); ok && wide[cover] != 0 && !yield(r) {
					return
				}
			}
		}
	}
}

// mayCover keeps a change to a narrow rule from going over the many beside it.
func (s ruleShape) mayCover(o ruleShape) bool {
	return s != o && s.srcBits <= o.srcBits && (!s.address || o.address) && (!s.vlan || o.vlan) && (!s.key || o.key) && (!s.iface || o.iface)
}

func (u union) count(r flow.Rule, n int) {
	shape := shapeOf(r)
	if u[shape] == nil {
		u[shape] = map[flow.Rule]int{}
	}
	u[shape][r] += n
	if u[shape][r] == 0 {
		delete(u[shape], r)
	}
	if len(u[shape]) == 0 {
		delete(u, shape)
	}
}
