package mlx5

import (
	"math/bits"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// abilities says what a card's rules can ask about.
type abilities struct {
	// matchers can rule out fragments, and match 802.1ad tags.
	matchers bool
	// The card finds the key and the inner headers of these tunnels.
	gre, vxlan, geneve bool
}

const (
	typeMPLS, typeMPLSMulticast = 0x8847, 0x8848
	typeVNTag, typeCiscoTag     = 0x8926, 0x8988
)

// opaqueTypes stand between a mirrored frame's Ethernet and IP headers. Software
// steps over them, but a card may not.
var opaqueTypes = []uint16{typeMPLS, typeMPLSMulticast, typeVNTag, typeCiscoTag}

// otherGREProtocols stand in for "any" where that would take fragments too. The
// kernel gets what they leave, and the flow's socket gets it from there.
var otherGREProtocols = []uint16{packet.TypeIPv4, packet.TypeIPv6, packet.TypeEthernet, typeMPLS, typeMPLSMulticast}

// A lowering gathers the card's rules for one of the engine's.
type lowering struct {
	abilities
	flow   flow.Rule
	target backend.Target
	ownMAC [6]byte
	rules  []rule
}

func (a abilities) lower(f flow.Rule, scope *backend.Scope) []rule {
	l := lowering{abilities: a, flow: f, ownMAC: scope.MAC}
	for _, l.target = range scope.Targets(f) {
		ethernet := uverbs.Match{}.Ethernet(l.target.MAC, l.target.VLAN)
		l.addFrames(ethernet)
		if l.target.VLAN != 0 && a.matchers {
			l.addFrames(ethernet.ServiceTag())
		}
	}
	return l.rules
}

func (l *lowering) addFrames(ethernet uverbs.Match) {
	t := l.target
	ip := ethernet.IP(t.V6, t.Src, t.Dst, 0)
	switch f := l.flow; {
	case f.Tunnel == flow.NoTunnel:
		l.addPorts(ip, familyHash(t.V6)|uverbs.HashUDP)
	case f.TunnelPort() != 0:
		l.addUDPTunnel(ip.UDP(f.TunnelPort()))
	case !l.gre:
		l.add(ethernet.IP(t.V6, t.Src, t.Dst, packet.ProtoGRE), familyHash(t.V6), priorityCatchAll)
	case f.Tunnel == flow.ERSPAN: // the card cannot see past an ERSPAN header
		l.add(ip.GRE(packet.TypeERSPAN, 0, false), familyHash(t.V6), priorityExact)
		l.add(ip.GRE(packet.TypeERSPANIII, 0, false), familyHash(t.V6), priorityExact)
	default:
		l.addGRE(ip)
	}
}

func (l *lowering) add(m uverbs.Match, hash uint64, priority uint16) {
	r := rule{slot: slot{m.Canonical(), priority}, to: destination{hash, everyTile}}
	if l.flow.HasTile {
		r.match = r.match.Ranked()
		r.priority -= placedLead
		r.to.tile = l.flow.Tile
	}
	l.rules = append(l.rules, r)
	// Once a second program uses the card, the port loops the host's own multicast
	// back. The kernel has already given that to the flow's socket.
	if l.target.Dst.IsMulticast() && l.matchers {
		own := slot{m.From(l.ownMAC).Ranked(), priorityExemption}
		l.rules = append(l.rules, rule{slot: own, to: destination{tile: noTile}, common: true})
	}
}

// addPorts covers the rule's ports with aligned blocks, of which a range needs at
// most 30. A fragment has no port, which to the card is port 0.
func (l *lowering) addPorts(ip uverbs.Match, hash uint64) {
	first, last := l.flow.Ports()
	if first == 0 && !l.matchers {
		first = 1
	}
	for port := uint(first); port <= uint(last); {
		size := uint(1) << min(bits.TrailingZeros(port), bits.Len(uint(last)-port+1)-1)
		l.add(ip.UDPMasked(uint16(port), ^uint16(size-1)), hash, priorityExact)
		port += size
	}
}

// addInner takes the tunnel's packets of one family.
func (l *lowering) addInner(tunnel uverbs.Match, v6 bool) {
	hash := innerHash | familyHash(v6)
	if f := l.flow; f.Everything {
		l.add(tunnel.IP(v6, netip.Prefix{}, netip.Addr{}, 0), hash, priorityExact)
	} else if backend.InFamily(v6, f.Addr, f.Src.Addr()) {
		l.addPorts(tunnel.IP(v6, f.Src, backend.Specific(f.Addr), 0), hash)
	}
}

func (l *lowering) addGRE(ip uverbs.Match) {
	gre := func(protocol uint16) uverbs.Match { return ip.GRE(protocol, l.flow.Key, l.flow.HasKey) }
	l.addInner(gre(packet.TypeIPv4), false)
	l.addInner(gre(packet.TypeIPv6), true)
	l.addInner(gre(packet.TypeEthernet), false)
	l.addInner(gre(packet.TypeEthernet), true)
	if !l.flow.Everything {
		return
	}
	protocols := otherGREProtocols
	if l.matchers {
		protocols = []uint16{0}
	}
	for _, protocol := range protocols {
		l.add(gre(protocol), familyHash(l.target.V6), priorityCatchAll)
	}
}

// addUDPTunnel falls back on the outer headers, whose source port is usually a
// hash of the inner ones.
func (l *lowering) addUDPTunnel(udp uverbs.Match) {
	f := l.flow
	outerHash := familyHash(l.target.V6) | uverbs.HashUDP
	if !l.seesInside(f) {
		l.add(udp, outerHash, priorityCatchAll)
		return
	}
	tunnel := udp.VXLAN(f.Key, f.HasKey)
	if f.Tunnel == flow.Geneve {
		tunnel = udp.Geneve(f.Key, f.HasKey)
	}
	l.addInner(tunnel, false)
	l.addInner(tunnel, true)
	if f.Everything {
		l.add(tunnel, outerHash, priorityCatchAll)
		return
	}
	if f.HasTile { // the next rules would not tell this flow's packets from another's
		return
	}
	for _, etherType := range opaqueTypes {
		l.add(tunnel.EtherType(etherType), outerHash, priorityCatchAll)
		l.rules[len(l.rules)-1].common = true
	}
}

// seesInside reports whether the card can match a rule's key and inner headers.
// It parses a UDP tunnel only on that tunnel's usual port.
func (a abilities) seesInside(f flow.Rule) bool {
	usualPort := f.TunnelPort() == flow.Rule{Tunnel: f.Tunnel}.TunnelPort()
	switch f.Tunnel {
	case flow.GRE:
		return a.gre
	case flow.VXLAN:
		return a.vxlan && usualPort
	case flow.Geneve:
		return a.geneve && usualPort && (a.matchers || !f.HasKey)
	}
	return false
}

// widen returns a rule as widely as the card steers it.
func (a abilities) widen(f flow.Rule) []flow.Rule {
	gre := flow.Rule{Tunnel: flow.GRE, Everything: true}
	erspan := flow.Rule{Tunnel: flow.ERSPAN, Everything: true}
	switch {
	case f.Tunnel == flow.NoTunnel, a.seesInside(f):
		return []flow.Rule{f}
	case f.TunnelPort() != 0:
		return []flow.Rule{{Tunnel: f.Tunnel, OuterPort: f.OuterPort, Everything: true}}
	case !a.gre:
		return []flow.Rule{gre, erspan}
	}
	return []flow.Rule{erspan}
}
