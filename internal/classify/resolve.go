package classify

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Resolve takes packets of one layout, whose Flow is their port's Shortcut and
// whose frames have HeadSize bytes of memory. It gives them their flows, up to
// the first that has none. It returns how many that is, and their flows ORed and ANDed.
func (t *Table) Resolve(l *Layout, descs []packet.Desc) (n int, anyFlows, allFlows uint16) {
	allFlows = 0xffff
	probed := 0
	for ; n < len(descs); n++ {
		d := &descs[n]
		if d.Flow >= Search && n >= probed {
			probed = min(n+probeSize, len(descs))
			t.probeFirstClass(l, descs[n:probed])
		}
		if d.Flow >= Search {
			id, _, ok := t.Decide(l, mem.At[[HeadSize]byte](d.Frame)[:])
			if !ok {
				break
			}
			d.Flow = id
		}
		anyFlows |= d.Flow
		allFlows &= d.Flow
	}
	return n, anyFlows, allFlows
}

const probeSize = 64

// A probe is a search of one class for many frames. It first loads all of their
// buckets and only then compares, so that the cache misses overlap.
type probe struct {
	mask     key
	pages    []*hashPage
	seed     uint64
	scope    scope
	shortcut Shortcut

	addrsAt, portAt, vlanAt, keyAt uintptr

	tags   [probeSize]uint64
	chains [probeSize]*leaf
}

// probeFirstClass gives a flow to each packet that has the first one's shortcut,
// if a rule of the class in that shortcut takes it.
func (t *Table) probeFirstClass(l *Layout, descs []packet.Desc) {
	c := class(descs[0].Flow &^ Search)
	if c == 0 || c&byVLAN != 0 && l.VLANAt == 0 || c&byKey != 0 && l.KeyAt == 0 {
		return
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
		p.search6(descs)
		return
	}
	p.addrsAt = uintptr(l.IPAt) + src4At
	p.load4(descs)
	p.compare4(descs)
}

func (p *probe) port(frame uintptr) uint64 {
	return uint64(be.Uint16(mem.At[[2]byte](frame + p.portAt)[:]))
}

// vlanAndKey reads a field that the layout lacks from offset 0. The mask drops it.
func (p *probe) vlanAndKey(frame uintptr) uint64 {
	vlan := be.Uint16(mem.At[[2]byte](frame + p.vlanAt)[:])
	return uint64(vlan)<<vlanShift&vlanMask | uint64(be.Uint32(mem.At[[4]byte](frame + p.keyAt)[:]))<<keyShift | hasKey
}

func (p *probe) addrs4(frame uintptr) uint64 {
	return le.Uint64(mem.At[[8]byte](frame + p.addrsAt)[:]) & p.mask.addrs[0]
}

func (p *probe) load4(descs []packet.Desc) {
	for i := range descs[:min(len(descs), probeSize)] {
		frame := descs[i].Frame
		tags := p.port(frame)
		if p.mask.tags > portMask {
			tags |= p.vlanAndKey(frame)
		}
		tags &= p.mask.tags
		p.tags[i] = tags
		p.chains[i] = chain(p.pages, hash4(p.addrs4(frame), tags, p.seed))
	}
}

func (p *probe) compare4(descs []packet.Desc) {
	for i := range descs[:min(len(descs), probeSize)] {
		d := &descs[i]
		if d.Flow != p.shortcut {
			continue
		}
		addrs := p.addrs4(d.Frame)
		for l := p.chains[i]; l != nil; l = l.next {
			if l.addrs[0] == addrs && l.tags == p.tags[i] && l.scope == p.scope {
				d.Flow = l.flow
				break
			}
		}
	}
}

func (p *probe) search6(descs []packet.Desc) {
	var keys [probeSize]key
	for i := range descs {
		frame, k := descs[i].Frame, &keys[i]
		k.readAddrs(mem.At[[packet.IPv6Size]byte](frame + p.addrsAt - src6At)[:], true)
		k.tags = p.port(frame) | p.vlanAndKey(frame)
		k.and(&p.mask)
		p.chains[i] = chain(p.pages, k.hash(p.scope))
	}
	for i := range descs {
		if l := p.chains[i].find(&keys[i], p.scope); l != nil && descs[i].Flow == p.shortcut {
			descs[i].Flow = l.flow
		}
	}
}
