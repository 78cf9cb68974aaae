package classify

import (
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le, be = binary.LittleEndian, binary.BigEndian

// A class says which fields a rule asks about, other than ports. Its bits are in the order of
// precedence, so of two classes the greater is the more specific.
type class uint16

const (
	byFamily class = 1 << iota
	byVLAN
	byKey
	bySrcBit // the prefix's length takes eight bits from here

	bySrc = 0xff * bySrcBit
	byDst = 0x100 * bySrcBit

	// opensTunnel is no rule's class. It marks a port on which a rule names a tunnel.
	opensTunnel = byDst << 1
)

// settled reports whether choosing a Ports and a port checks all that c asks.
func (c class) settled() bool { return c&^byFamily == 0 }

func (c class) srcBits() uint8 { return uint8(c / bySrcBit) }

// with returns the class that asks about all that either does.
func (c class) with(other class) class {
	return (c|other)&^bySrc | max(c&bySrc, other&bySrc)
}

// A key holds the fields of a packet that rules can ask about, other than ports.
type key struct {
	// addrs is the source and then the destination, as little-endian loads read
	// them from the header. IPv4 fills only the first word.
	addrs [4]uint64
	tags  uint64
}

// The parts of key.tags.
const (
	vlanShift = 16
	vlanMask  = 0xfff << vlanShift
	hasKey    = 1 << 31
	keyShift  = 32
	keyMask   = 0xffffffff<<keyShift | hasKey
)

func tagsOf(vlan uint16, tunnelKey uint32, keyed bool) uint64 {
	tags := uint64(vlan) << vlanShift
	if keyed {
		tags |= uint64(tunnelKey)<<keyShift | hasKey
	}
	return tags
}

// readAddrs takes the addresses from an IP header.
func (k *key) readAddrs(ip []byte, v6 bool) {
	if !v6 {
		k.addrs[0] = le.Uint64(ip[src4At:])
		return
	}
	both := ip[src6At:packet.IPv6Size]
	k.addrs[0] = le.Uint64(both)
	k.addrs[1] = le.Uint64(both[8:])
	k.addrs[2] = le.Uint64(both[16:])
	k.addrs[3] = le.Uint64(both[24:])
}

// Where the IP headers have their source. The destination follows it.
const (
	src4At = 12
	src6At = 8
)

func (d *Datagram) key(v6 bool) key {
	k := key{tags: tagsOf(d.VLAN, d.Key, d.HasKey)}
	src, dst := d.Src.As16(), d.Dst.As16()
	if v6 {
		k.addrs = [4]uint64{le.Uint64(src[:]), le.Uint64(src[8:]), le.Uint64(dst[:]), le.Uint64(dst[8:])}
	} else {
		k.addrs[0] = uint64(le.Uint32(src[12:])) | uint64(le.Uint32(dst[12:]))<<32
	}
	return k
}

// prefixMasks is indexed by a prefix's length, and is in the byte order of a key.
var prefixMasks = func() (masks [256][2]uint64) {
	ones := netip.MustParseAddr("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")
	for bits := range ones.BitLen() + 1 {
		b := netip.PrefixFrom(ones, bits).Masked().Addr().As16()
		masks[bits] = [2]uint64{le.Uint64(b[:]), le.Uint64(b[8:])}
	}
	return masks
}()

// mask sets m to the bits of a key that c asks about.
func (c class) mask(m *key, v6 bool) {
	src, dst := &prefixMasks[c.srcBits()], c.allIf(byDst)
	if v6 {
		m.addrs = [4]uint64{src[0], src[1], dst, dst}
	} else {
		m.addrs = [4]uint64{src[0] | dst<<32}
	}
	m.tags = c.allIf(byVLAN)&vlanMask | c.allIf(byKey)&keyMask
}

func (c class) allIf(field class) uint64 {
	if c&field != 0 {
		return 1<<64 - 1
	}
	return 0
}

// and keeps only the bits of k that other has too.
func (k *key) and(other *key) {
	k.addrs[0] &= other.addrs[0]
	k.addrs[1] &= other.addrs[1]
	k.addrs[2] &= other.addrs[2]
	k.addrs[3] &= other.addrs[3]
	k.tags &= other.tags
}

// src returns the prefix that m asks about. No rule has both.
func (m *Match) src() netip.Prefix {
	if m.Tunnel.Whole {
		return m.Outer.Src
	}
	return m.Inner.Src
}

func (m *Match) family() Family { return max(m.Inner.Family, familyOf(m.Outer.Src.Addr())) }

func (m *Match) class() class {
	return classIf(m.Inner.Dst.IsValid(), byDst) |
		class(max(m.src().Bits(), 0))*bySrcBit |
		classIf(m.Tunnel.HasKey, byKey) |
		classIf(m.Outer.VLAN != 0, byVLAN) |
		classIf(m.family() != AnyFamily, byFamily)
}

func classIf(asked bool, field class) class {
	if asked {
		return field
	}
	return 0
}

// key returns what the key of a packet that m takes is, under the mask of m's class.
func (m *Match) key(v6 bool) key {
	d := Datagram{
		Src: m.src().Addr(), Dst: m.Inner.Dst,
		VLAN: m.Outer.VLAN, Key: m.Tunnel.Key, HasKey: m.Tunnel.HasKey,
	}
	return d.key(v6)
}
