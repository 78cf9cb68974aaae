package classify

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/hw/mem"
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
	VLANAt, KeyAt        uint8 // 0 if there is none
}

// Ports returns the shortcuts for one kind of datagram.
func (t *Table) Ports(tunnel flow.Tunnel, v6 bool) *Ports { return t.ports[spaceOf(tunnel, v6)] }

// Fields names the fields that decided a frame's flow. It is comparable.
type Fields struct{ inner, outer class }

// Decide returns the flow of a sound frame. Every frame of the layout that has
// the same bits in the fields returned has the same flow.
func (t *Table) Decide(l *Layout, frame []byte) (id uint16, by Fields, ok bool) {
	k := key{tags: uint64(be.Uint16(frame[l.UDPAt+2:]))}
	if l.VLANAt != 0 {
		k.tags |= uint64(be.Uint16(frame[l.VLANAt:])) << vlanShift & vlanMask
	}
	if l.KeyAt != 0 {
		k.tags |= uint64(be.Uint32(frame[l.KeyAt:]))<<keyShift | hasKey
	}
	k.readAddrs(frame[l.IPAt:], l.V6)
	id, by.inner, ok = t.searchDatagram(spaceOf(l.Tunnel, l.V6), &k, 0)
	if outer := spaceOf(l.Tunnel, false); !ok && t.whole[outer] != nil {
		k.readAddrs(frame[l.OuterAt:], false)
		id, by.outer, ok = t.search(t.whole[outer], outer, &k, 0)
	}
	return id, by, ok
}

// Mask returns the bits of a frame that hold the fields, and the port.
func (l *Layout) Mask(f Fields) (mask [HeadSize]byte) {
	var m key
	f.inner.with(f.outer).mask(&m, l.V6)
	be.PutUint16(mask[l.UDPAt+2:], portMask)
	if l.VLANAt != 0 {
		be.PutUint16(mask[l.VLANAt:], uint16(m.tags&vlanMask>>vlanShift))
	}
	if l.KeyAt != 0 {
		be.PutUint32(mask[l.KeyAt:], uint32(m.tags>>keyShift))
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

// Resolve takes packets of one layout, whose Flow is their port's Shortcut and
// whose frames have HeadSize bytes of memory. It gives them their flows, up to
// the first that has none. It returns how many that is, and their flows ORed and ANDed.
func (t *Table) Resolve(l *Layout, descs []packet.Desc) (n int, anyFlows, allFlows uint16) {
	for n < len(descs) {
		d := &descs[n]
		if d.Flow < Search {
			n++
		} else if run := t.resolveByFirstClass(l, descs[n:]); run > 0 {
			n += run
		} else if id, _, ok := t.Decide(l, mem.At[[HeadSize]byte](d.Frame)[:]); ok {
			d.Flow = id
		} else {
			break
		}
	}
	allFlows = 0xffff
	for i := range descs[:n] {
		anyFlows |= descs[i].Flow
		allFlows &= descs[i].Flow
	}
	return n, anyFlows, allFlows
}

// A probe is a search of one class, made ready for many frames.
type probe struct {
	mask     key
	pages    []*hashPage
	seed     uint64
	scope    scope
	shortcut Shortcut

	addrsAt, portAt, vlanAt, keyAt uintptr
}

// resolveByFirstClass goes on for as long as packets have the same class to try
// first, and a rule of that class takes them.
func (t *Table) resolveByFirstClass(l *Layout, descs []packet.Desc) int {
	c := class(descs[0].Flow &^ Search)
	if c == 0 || c&byVLAN != 0 && l.VLANAt == 0 || c&byKey != 0 && l.KeyAt == 0 {
		return 0
	}
	var p probe
	c.mask(&p.mask, l.V6)
	p.pages = t.hash.pages
	p.shortcut = descs[0].Flow
	p.scope = scopeOf(spaceOf(l.Tunnel, l.V6), c)
	p.seed = p.scope.seed()
	p.portAt = uintptr(l.UDPAt) + 2
	p.vlanAt = uintptr(l.VLANAt)
	p.keyAt = uintptr(l.KeyAt)
	if l.V6 {
		p.addrsAt = uintptr(l.IPAt) + src6At
		return p.run6(descs)
	}
	p.addrsAt = uintptr(l.IPAt) + src4At
	return p.run4(descs)
}

// rareTags reads a field that the layout lacks from offset 0. The mask drops it.
func (p *probe) rareTags(frame uintptr) uint64 {
	vlan := be.Uint16(mem.At[[2]byte](frame + p.vlanAt)[:])
	return uint64(vlan)<<vlanShift | uint64(be.Uint32(mem.At[[4]byte](frame + p.keyAt)[:]))<<keyShift | hasKey
}

func (p *probe) run4(descs []packet.Desc) int {
	for i := range descs {
		d := &descs[i]
		tags := uint64(be.Uint16(mem.At[[2]byte](d.Frame + p.portAt)[:]))
		if p.mask.tags > portMask {
			tags |= p.rareTags(d.Frame)
		}
		tags &= p.mask.tags
		addrs := le.Uint64(mem.At[[8]byte](d.Frame + p.addrsAt)[:]) & p.mask.addrs[0]
		l := chain(p.pages, hash4(addrs, tags, p.seed))
		for l != nil && (l.addrs[0] != addrs || l.tags != tags || l.scope != p.scope) {
			l = l.next
		}
		if l == nil || d.Flow != p.shortcut {
			return i
		}
		d.Flow = l.flow
	}
	return len(descs)
}

func (p *probe) run6(descs []packet.Desc) int {
	for i := range descs {
		d := &descs[i]
		tags := uint64(be.Uint16(mem.At[[2]byte](d.Frame + p.portAt)[:]))
		if p.mask.tags > portMask {
			tags |= p.rareTags(d.Frame)
		}
		tags &= p.mask.tags
		both, mask := mem.At[[32]byte](d.Frame+p.addrsAt), &p.mask.addrs
		src0, src1 := le.Uint64(both[0:])&mask[0], le.Uint64(both[8:])&mask[1]
		dst0, dst1 := le.Uint64(both[16:])&mask[2], le.Uint64(both[24:])&mask[3]
		l := chain(p.pages, hash4(foldAddrs(src0, src1, dst0, dst1), tags, p.seed))
		for l != nil && (l.addrs[0]^src0)|(l.addrs[1]^src1)|(l.addrs[2]^dst0)|(l.addrs[3]^dst1)|(l.tags^tags)|uint64(l.scope^p.scope) != 0 {
			l = l.next
		}
		if l == nil || d.Flow != p.shortcut {
			return i
		}
		d.Flow = l.flow
	}
	return len(descs)
}
