package classify

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Resolve takes packets of one layout, whose Flow is their port's Shortcut and
// whose frames have HeadSize bytes of memory. It gives them their flows, up to
// the first that has none. It returns how many that is, and their flows ORed and ANDed.
func (t *Table) Resolve(l *Layout, descs []packet.Desc) (n int, anyFlows, allFlows uint16) {
	ports := t.PortsOf(l)
	n, flows := t.resolveOnePort(l, ports, descs)
	for searched := n; n < len(descs); n++ {
		d := &descs[n]
		if n == searched {
			searched = min(n+searchSize, len(descs))
			t.searchMany(l, ports, descs[n:searched])
		}
		if d.Flow >= Search {
			id, _, ok := t.Decide(l, head(d))
			if !ok {
				break
			}
			d.Flow = id
		}
		flows |= flowBits(d.Flow)
	}
	return n, uint16(flows), ^uint16(flows >> 16)
}

func head(d *packet.Desc) []byte { return mem.At[[HeadSize]byte](d.Frame)[:] }

// resolveOnePort is Resolve for the commonest crowd of rules: IPv4 addresses or
// sources on one port. It returns the OR of the packets' flowBits.
func (t *Table) resolveOnePort(l *Layout, ports *Ports, descs []packet.Desc) (n int, flows uint32) {
	if len(descs) == 0 || descs[0].Flow != searchGroups || l.V6 || l.UDPAt != l.IPAt+packet.IPv4Size {
		return 0, 0
	}
	g := ports.groupsAt(be.Uint16(head(&descs[0])[l.UDPAt+2:]))
	if g.tagMask != 0 {
		return 0, 0
	}
	return resolveGroup4(descs, uintptr(l.IPAt)+src4At, g.addrMask4, g.scope, t.hash.pages)
}

// addrsAndPorts is the end of an IPv4 header with no options, and the start of UDP's.
type addrsAndPorts struct {
	addrs   [8]byte
	_       [2]byte
	dstPort [2]byte
}

// resolveGroup4InGo stops at a packet that the group does not take, or whose port is
// not the first one's. There must be a first.
func resolveGroup4InGo(descs []packet.Desc, addrsAt uintptr, mask uint64, s scope, pages []*hashPage) (n int, flows uint32) {
	port := mem.At[addrsAndPorts](descs[0].Frame + addrsAt).dstPort
	for ; n < len(descs); n++ {
		d := &descs[n]
		h := mem.At[addrsAndPorts](d.Frame + addrsAt)
		if h.dstPort != port {
			break
		}
		addrs := le.Uint64(h.addrs[:]) & mask
		found := chain(pages, hash4(addrs, salt(0, s)))
		for found.addrs[0] != addrs || found.scope != s {
			if found = found.next; found == nil {
				return n, flows
			}
		}
		d.Flow = uint16(found.value)
		flows |= found.value
	}
	return n, flows
}

const searchSize = 64

// A query is a packet that has no flow yet, and the next group to try.
type query struct {
	desc  *packet.Desc
	group *group
	addrs uintptr // where the frame has them
	tags  uint64
}

// searchMany gives flows to the packets that a group on their port takes. It
// makes rounds that try one group for each packet still left. Which packets a round
// settles is data and not a branch, so a mix of rules costs no mispredictions.
func (t *Table) searchMany(l *Layout, ports *Ports, descs []packet.Desc) {
	addrsAt, portAt := uintptr(l.IPAt)+src4At, uintptr(l.UDPAt)+2
	if l.V6 {
		addrsAt = uintptr(l.IPAt) + src6At
	}
	var queries [searchSize]query
	n := 0
	for i := range descs {
		d, q := &descs[i], &queries[n%searchSize]
		q.desc = d
		q.group = ports.groupsAt(be.Uint16(mem.At[[2]byte](d.Frame + portAt)[:]))
		q.addrs = d.Frame + addrsAt
		n += count(d.Flow == searchGroups)
	}
	left := queries[:n]
	if l.VLANAt != 0 || l.KeyAt != 0 {
		for i := range left {
			left[i].tags = l.tags(head(left[i].desc))
		}
	}
	for len(left) > 0 {
		if l.V6 {
			left = round6(left, t.hash.pages)
		} else {
			left = round4(left, t.hash.pages)
		}
	}
}

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

// round4 returns the queries that are left, in the same memory.
func round4(queries []query, pages []*hashPage) []query {
	left := 0
	for _, q := range queries {
		g := q.group
		addrs, tags := le.Uint64(mem.At[[8]byte](q.addrs)[:])&g.addrMask4, q.tags&g.tagMask
		l := chain(pages, hash4(addrs, salt(tags, g.scope)))
		for l.next != nil && (l.addrs[0] != addrs || l.scope != g.scope || l.tags != tags) {
			l = l.next
		}
		missed := (l.addrs[0]^addrs)|uint64(l.scope^g.scope)|(l.tags^tags) != 0
		left += q.settle(l, missed, &queries[left])
	}
	return queries[:left]
}

func round6(queries []query, pages []*hashPage) []query {
	left := 0
	for _, q := range queries {
		g, both := q.group, mem.At[[32]byte](q.addrs)
		src, dst := &prefixMasks[g.class.srcBits()], g.class.allIf(byDst)
		var k key
		k.addrs[0] = le.Uint64(both[:]) & src[0]
		k.addrs[1] = le.Uint64(both[8:]) & src[1]
		k.addrs[2] = le.Uint64(both[16:]) & dst
		k.addrs[3] = le.Uint64(both[24:]) & dst
		k.tags = q.tags & g.tagMask
		l := chain(pages, hash4(fold6(k.addrs[0], k.addrs[1], k.addrs[2], k.addrs[3]), salt(k.tags, g.scope)))
		for l.next != nil && !l.is(&k, g.scope) {
			l = l.next
		}
		left += q.settle(l, !l.is(&k, g.scope), &queries[left])
	}
	return queries[:left]
}

// settle gives the packet l's flow, or Search if it missed. It writes the query for
// the next group, and returns 1 if that is to be made.
func (q query) settle(l *leaf, missed bool, next *query) int {
	q.desc.Flow = uint16(l.value) | Search*uint16(count(missed))
	q.group = q.group.next
	*next = q
	return count(missed) & count(q.group != nil)
}
