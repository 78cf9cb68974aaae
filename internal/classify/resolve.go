package classify

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Resolve takes packets of one layout, whose Flow is their port's Shortcut and
// whose frames have HeadSize bytes of memory. It gives them their flows, up to
// the first that has none. It returns how many that is, and their flows ORed and ANDed.
func (t *Table) Resolve(l *Layout, descs []packet.Desc) (n int, anyFlows, allFlows uint16) {
	n, anyFlows, allFlows = t.resolveOnePort(l, descs)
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

// resolveOnePort is Resolve for the commonest crowd of rules: IPv4 addresses or
// sources on one port. All but the addresses is then constant and fits in registers.
func (t *Table) resolveOnePort(l *Layout, descs []packet.Desc) (n int, anyFlows, allFlows uint16) {
	if len(descs) == 0 || descs[0].Flow <= Search || l.V6 || class(descs[0].Flow)&(byVLAN|byKey) != 0 || l.UDPAt != l.IPAt+packet.IPv4Size {
		return 0, 0, 0xffff
	}
	c := class(descs[0].Flow &^ Search)
	var mask key
	c.mask(&mask, false)
	addrsAt := uintptr(l.IPAt) + src4At
	port := mem.At[addrsAndPorts](descs[0].Frame + addrsAt).dstPort
	want := leaf{scope: scopeOf(spaceOf(l.Tunnel, false), c)}
	want.tags = uint64(be.Uint16(port[:])) & mask.tags
	salted, pages := salt(want.tags, want.scope.seed()), t.hash.pages
	// The flows' complements are ORed in the high half, which saves a register.
	var flows uint32
	for ; n < len(descs); n++ {
		d := &descs[n]
		h := mem.At[addrsAndPorts](d.Frame + addrsAt)
		addrs := le.Uint64(h.addrs[:]) & mask.addrs[0]
		found := chain(pages, hash4(addrs, salted))
		for found != nil && found.addrs[0] != addrs {
			found = found.next
		}
		if found == nil || found.tags != want.tags || found.scope != want.scope || h.dstPort != port {
			break
		}
		d.Flow = found.flow
		flows |= uint32(found.flow) | uint32(^found.flow)<<16
	}
	return n, uint16(flows), ^uint16(flows >> 16)
}

// addrsAndPorts is the end of an IPv4 header with no options, and the start of UDP's.
type addrsAndPorts struct {
	addrs   [8]byte
	_       [2]byte
	dstPort [2]byte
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
		p.chains[i] = chain(p.pages, hash4(p.addrs4(frame), salt(tags, p.seed)))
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
