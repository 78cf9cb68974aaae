package uverbs

import (
	"net"
	"net/netip"
)

// A Match is what a flow rule asks of a frame's headers. It is built from the
// outside in, and is comparable. A zero argument to a method matches anything.
type Match struct {
	outer, inner layer
	dstMAC       [6]byte
	srcMAC       [6]byte
	vlan         uint16
	hasEthernet  bool
	serviceTag   bool
	ranked       bool

	tunnel      tunnel
	greProtocol uint16
	key         uint32 // or the VNI
	hasKey      bool
}

// A layer is the headers outside a tunnel, or those inside it.
type layer struct {
	src            netip.Prefix
	dst            netip.Addr
	etherType      uint16
	port, portMask uint16
	version        uint8
	protocol       uint8
	hasUDP         bool
}

type tunnel uint8

const (
	noTunnel tunnel = iota
	gre
	vxlan
	geneve
)

const (
	typeIPv4, typeIPv6       = 0x0800, 0x86dd
	protocolUDP, protocolGRE = 17, 47
)

func (m *Match) innermost() *layer {
	if m.tunnel == noTunnel {
		return &m.outer
	}
	return &m.inner
}

// Ethernet adds a destination address and the ID of an 802.1Q tag.
func (m Match) Ethernet(dst [6]byte, vlan uint16) Match {
	m.hasEthernet = true
	m.dstMAC = dst
	m.vlan = vlan
	return m
}

// From adds a source address to the Ethernet header.
func (m Match) From(src [6]byte) Match {
	m.srcMAC = src
	return m
}

// ServiceTag asks for an 802.1ad tag instead. Only [Matchers] can say that.
func (m Match) ServiceTag() Match {
	m.serviceTag = true
	return m
}

// Ranked makes a multicast rule keep its priority. The kernel puts a rule that
// tests the address's group bit after all others (flow_is_multicast_only), so this
// one leaves that bit to the IP address.
func (m Match) Ranked() Match {
	m.ranked = m.dstMAC[0]&1 != 0
	return m
}

// IP adds an IP header of one family.
func (m Match) IP(v6 bool, src netip.Prefix, dst netip.Addr, protocol uint8) Match {
	l := m.innermost()
	l.version = 4
	l.etherType = typeIPv4
	if v6 {
		l.version = 6
		l.etherType = typeIPv6
	}
	// The card also finds IP behind MPLS labels, which the EtherType rules out.
	// Inside a tunnel there may be no Ethernet header.
	if l == &m.inner {
		l.etherType = 0
	}
	// Matches that the kernel takes for equal must be equal here.
	if src.Bits() > 0 {
		l.src = src
	}
	l.dst = dst
	l.protocol = protocol
	return m
}

// EtherType adds the type of the frame inside a tunnel.
func (m Match) EtherType(etherType uint16) Match {
	m.inner.etherType = etherType
	return m
}

// UDP adds a UDP header.
func (m Match) UDP(dstPort uint16) Match { return m.UDPMasked(dstPort, maskIf[uint16](dstPort != 0)) }

// UDPMasked adds a UDP header whose destination port has these bits under a mask.
func (m Match) UDPMasked(dstPort, mask uint16) Match {
	l := m.innermost()
	l.hasUDP = true
	l.port = dstPort
	l.portMask = mask
	return m
}

// GRE adds a GRE header. What is added after it matches inside the tunnel.
func (m Match) GRE(protocol uint16, key uint32, hasKey bool) Match {
	m.greProtocol = protocol
	return m.enter(gre, key, hasKey)
}

// VXLAN is like GRE. It follows a UDP header.
func (m Match) VXLAN(vni uint32, hasVNI bool) Match { return m.enter(vxlan, vni, hasVNI) }

// Geneve is like VXLAN. Only [Matchers] can match its VNI.
func (m Match) Geneve(vni uint32, hasVNI bool) Match { return m.enter(geneve, vni, hasVNI) }

func (m Match) enter(kind tunnel, key uint32, hasKey bool) Match {
	m.tunnel = kind
	m.key = key
	m.hasKey = hasKey
	return m
}

// Canonical returns the same match in the form that all equal ones share.
func (m Match) Canonical() Match {
	if m.tunnel != gre && !m.hasKey && m.inner == (layer{}) {
		m.tunnel = noTunnel
	}
	return m
}

func maskIf[T uint8 | uint16 | uint32](wanted bool) T {
	if wanted {
		return ^T(0)
	}
	return 0
}

func fill(mask []byte, wanted bool) {
	for i := range mask {
		mask[i] = maskIf[uint8](wanted)
	}
}

func (m *Match) putMACs(dst, dstMask, src, srcMask []byte) {
	copy(dst, m.dstMAC[:])
	fill(dstMask[:6], m.dstMAC != [6]byte{})
	copy(src, m.srcMAC[:])
	fill(srcMask[:6], m.srcMAC != [6]byte{})
	if m.ranked {
		dst[0] &^= 1
		dstMask[0] &^= 1
	}
}

// putAddresses takes slices as long as an address of the layer's family.
func (l *layer) putAddresses(src, srcMask, dst, dstMask []byte) {
	copy(src, l.src.Addr().AsSlice())
	copy(srcMask, net.CIDRMask(l.src.Bits(), 8*len(srcMask)))
	copy(dst, l.dst.AsSlice())
	fill(dstMask, l.dst.IsValid())
}
