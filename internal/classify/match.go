package classify

import (
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/flow"
)

// A Match is a rule in terms of the headers that it asks about, from the outside
// in. A field's zero value asks for nothing.
type Match struct {
	Outer  Outer
	Tunnel Tunnel
	Inner  Inner
}

// Outer asks about the frame's tag, and about the headers that carry a tunnel.
type Outer struct {
	VLAN uint16
	Src  netip.Prefix
	Port uint16 // the destination port of a tunnel that runs over UDP; never 0 for one
}

// Tunnel asks about the tunnel's own header. Kind must always agree.
type Tunnel struct {
	Kind   flow.Tunnel
	Key    uint32
	HasKey bool
	Whole  bool // takes all that the tunnel carries; Inner is then empty
}

// Inner asks about the datagram, whether or not it is in a tunnel.
type Inner struct {
	Family   Family // set whenever Dst or Src is
	Dst      netip.Addr
	Src      netip.Prefix // never of length 0
	Port     uint16
	LastPort uint16 // if not 0, the ports are Port to LastPort
}

// TakesPort reports whether port is among those that in asks for.
func (in Inner) TakesPort(port uint16) bool {
	return in.Port == 0 || in.Port <= port && port <= max(in.Port, in.LastPort)
}

// A Family is a version of IP.
type Family uint8

// The families.
const (
	AnyFamily Family = iota
	IPv4
	IPv6
)

func familyOf(a netip.Addr) Family {
	switch {
	case a.Is4():
		return IPv4
	case a.Is6():
		return IPv6
	}
	return AnyFamily
}

// Lower returns what a valid rule asks of a packet. It leaves out the interface,
// which no header tells.
func Lower(r flow.Rule) Match {
	m := Match{
		Outer:  Outer{VLAN: r.VLAN, Port: r.TunnelPort()},
		Tunnel: Tunnel{Kind: r.Tunnel, Key: r.Key, HasKey: r.HasKey, Whole: r.Everything},
	}
	if r.Everything {
		m.Outer.Src = r.Src
		return m
	}
	m.Inner.Port = r.Port
	m.Inner.LastPort = r.LastPort
	m.Inner.Family = max(familyOf(r.Addr), familyOf(r.Src.Addr()))
	if !r.Addr.IsUnspecified() {
		m.Inner.Dst = r.Addr
	}
	if r.Src.Bits() > 0 {
		m.Inner.Src = r.Src
	}
	return m
}

// CouldTake reports whether m could match a plain datagram to dst, on some VLAN,
// from one of sources or, if that is nil, from any address.
func (m Match) CouldTake(dst netip.AddrPort, sources []netip.Prefix) bool {
	in := m.Inner
	return m.Tunnel.Kind == flow.NoTunnel &&
		in.TakesPort(dst.Port()) &&
		(in.Family == AnyFamily || in.Family == familyOf(dst.Addr())) &&
		(!in.Dst.IsValid() || in.Dst == dst.Addr()) &&
		(!in.Src.IsValid() || sources == nil || slices.ContainsFunc(sources, in.Src.Overlaps))
}
