package classify

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// This file serves the fast paths, which check frames themselves and need only
// their flows. Its methods ignore a fallback, so a frame that they give to no
// flow must go to Table.Frame.

// HeadSize bounds the offsets in a Layout.
const HeadSize = 128

// A Layout says where the frames of one shape have the fields that rules ask about.
type Layout struct {
	Tunnel flow.Tunnel
	V6     bool // of the datagram; a tunnel's outer header is IPv4

	OuterAt, IPAt, UDPAt uint8
	VLANAt, KeyAt        uint8 // 0 if there is none; KeyAt is the first byte of a GRE key or a VNI

	OuterPort uint16 // of a tunnel over UDP
}

func (l *Layout) carrier() carrier { return carrier{l.OuterPort, l.Tunnel} }

// afterKey returns how many bits follow the key in the word that it starts.
func (l *Layout) afterKey() int { return 32 - packet.Tunnels[l.Tunnel].KeyBits }

func (l *Layout) tags(frame []byte) (tags uint64) {
	if l.VLANAt != 0 {
		tags = uint64(be.Uint16(frame[l.VLANAt:])) << vlanShift & vlanMask
	}
	if l.KeyAt != 0 {
		tags |= uint64(be.Uint32(frame[l.KeyAt:])>>l.afterKey())<<keyShift | hasKey
	}
	return tags
}

// Ports returns the shortcuts for plain datagrams, or for those in a tunnel over IP.
func (t *Table) Ports(tunnel flow.Tunnel, v6 bool) *Ports {
	return t.overIP[tunnel].ports[familyIndex(v6)]
}

// PortsOf returns the shortcuts for the datagrams of a layout.
func (t *Table) PortsOf(l *Layout) *Ports { return t.rulesOf(l.carrier()).ports[familyIndex(l.V6)] }

// Fields names the fields that decided a frame's flow. It is comparable.
type Fields struct{ inner, outer class }

// Decide returns the flow of a sound frame. Every frame of the layout that has
// the same bits in the fields returned has the same flow. A plain datagram whose
// port opens a tunnel gets none.
func (t *Table) Decide(l *Layout, frame []byte) (id uint16, by Fields, ok bool) {
	k := key{tags: l.tags(frame)}
	k.readAddrs(frame[l.IPAt:], l.V6)
	rules := t.rulesOf(l.carrier())
	list := rules.ports[familyIndex(l.V6)].groupsAt(be.Uint16(frame[l.UDPAt+2:]))
	if list != nil && list.class == opensTunnel {
		return 0, by, false
	}
	id, by.inner, ok = t.search(list, &k, l.V6, 0)
	if whole := rules.whole[familyIndex(false)]; !ok && whole != nil {
		k.readAddrs(frame[l.OuterAt:], false)
		id, by.outer, ok = t.search(whole, &k, false, 0)
	}
	return id, by, ok
}

// Mask returns the bits of a frame that hold the fields, and the port.
func (l *Layout) Mask(f Fields) (mask [HeadSize]byte) {
	var m key
	f.inner.with(f.outer).mask(&m, l.V6)
	be.PutUint16(mask[l.UDPAt+2:], 0xffff)
	if l.VLANAt != 0 {
		be.PutUint16(mask[l.VLANAt:], uint16(m.tags&vlanMask>>vlanShift))
	}
	if l.KeyAt != 0 {
		be.PutUint32(mask[l.KeyAt:], uint32(m.tags>>keyShift)<<l.afterKey())
	}
	if l.Tunnel != flow.NoTunnel {
		f.outer.mask(&m, false)
		le.PutUint64(mask[l.OuterAt+src4At:], m.addrs[0])
	}
	f.inner.mask(&m, l.V6)
	if !l.V6 {
		le.PutUint64(mask[l.IPAt+src4At:], m.addrs[0])
		return mask
	}
	for i, word := range m.addrs {
		le.PutUint64(mask[int(l.IPAt)+src6At+8*i:], word)
	}
	return mask
}
