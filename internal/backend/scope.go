package backend

import (
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A Scope says which frames on the wire are meant for this host. Steering acts
// before the kernel's own filters and routing, so without it a rule would also
// take what is bound for containers and other hosts.
type Scope struct {
	MAC   [6]byte
	VLAN  uint16 // of a VLAN interface
	Addrs []netip.Addr
	// Tagged are those of Addrs that only VLANs above the link have. A frame for
	// one that shows no tag has probably had it stripped. They are sorted.
	Tagged      []netip.Addr
	Promiscuous bool
}

// NewScope returns the scope of a link. Its addresses are the link's, those of
// the VLANs and masters above it, and the service addresses on loopback.
func NewScope(links []host.Link, link host.Link, promiscuous bool) *Scope {
	s := &Scope{MAC: link.MAC, Promiscuous: promiscuous}
	l := link
	for depth := 0; depth < len(links) && l.VLAN != 0; depth++ {
		s.VLAN = l.VLAN // the lowest VLAN's tag comes first in the frame
		l, _ = host.LinkByIndex(links, l.Parent)
	}
	above := []host.Link{link}
	onVLAN := map[int]bool{} // by index
	untagged := map[netip.Addr]bool{}
	for i := 0; i < len(above); i++ {
		for _, l := range links {
			seen := slices.ContainsFunc(above, func(a host.Link) bool { return a.Index == l.Index })
			if !seen && (l.Parent == above[i].Index || l.Index == above[i].Master || l.Loopback) {
				above = append(above, l)
				onVLAN[l.Index] = l.VLAN != 0 || onVLAN[above[i].Index]
			}
		}
		for _, p := range above[i].Addrs {
			if !p.Addr().IsLoopback() {
				s.Addrs = append(s.Addrs, p.Addr())
			}
			if !onVLAN[above[i].Index] {
				untagged[p.Addr()] = true
			}
		}
	}
	slices.SortFunc(s.Addrs, netip.Addr.Compare)
	s.Addrs = slices.Compact(s.Addrs)
	for _, addr := range s.Addrs {
		if !untagged[addr] {
			s.Tagged = append(s.Tagged, addr)
		}
	}
	return s
}

// Equal reports whether two scopes take the same frames.
func (s *Scope) Equal(o *Scope) bool {
	return s.MAC == o.MAC && s.VLAN == o.VLAN && s.Promiscuous == o.Promiscuous &&
		slices.Equal(s.Addrs, o.Addrs) && slices.Equal(s.Tagged, o.Tagged)
}

// IsTagged reports whether an address is one of Tagged.
func (s *Scope) IsTagged(addr netip.Addr) bool {
	_, found := slices.BinarySearchFunc(s.Tagged, addr, netip.Addr.Compare)
	return found
}

// A Target matches a frame's Ethernet and first IP headers. Zero fields, other
// than V6, match anything.
type Target struct {
	MAC  [6]byte
	VLAN uint16
	V6   bool
	Src  netip.Prefix
	Dst  netip.Addr
}

// Targets returns the outer headers with which a rule's packets can arrive.
func (s *Scope) Targets(r flow.Rule) []Target {
	t := Target{VLAN: max(r.VLAN, s.VLAN)}
	if r.Tunnel == flow.NoTunnel || r.Everything {
		t.Src = r.Src
	}
	var named netip.Addr
	if r.Tunnel == flow.NoTunnel {
		named = r.Addr
	}
	dsts := s.Addrs
	if named.IsValid() && !named.IsUnspecified() {
		dsts = []netip.Addr{named}
	} else if s.Promiscuous {
		dsts = []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	}
	var targets []Target
	for _, dst := range dsts {
		if !InFamily(dst.Is6(), t.Src.Addr(), named) {
			continue
		}
		t.V6, t.Dst = dst.Is6(), Specific(dst)
		if !s.Promiscuous {
			t.MAC = packet.MACFor(dst, s.MAC)
		}
		targets = append(targets, t)
	}
	return targets
}

// InFamily reports whether those of addrs that are valid are all of a family.
func InFamily(v6 bool, addrs ...netip.Addr) bool {
	return !slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.IsValid() && a.Is6() != v6 })
}

// Specific returns a, or the zero Addr for 0.0.0.0 and ::.
func Specific(a netip.Addr) netip.Addr {
	if a.IsUnspecified() {
		return netip.Addr{}
	}
	return a
}
