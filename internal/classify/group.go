package classify

import "cmp"

// A portRange is the ports from first to last. The zero range stands for a whole tunnel.
type portRange struct{ first, last uint16 }

var everyPort = portRange{0, 0xffff}

func (m *Match) ports() portRange {
	switch {
	case m.Tunnel.Whole:
		return portRange{}
	case m.Inner.Port == 0:
		return everyPort
	}
	return portRange{m.Inner.Port, max(m.Inner.Port, m.Inner.LastPort)}
}

// compare is negative if r is the more specific.
func (r portRange) compare(other portRange) int {
	return cmp.Or(cmp.Compare(r.last-r.first, other.last-other.first), cmp.Compare(r.first, other.first))
}

// A group stands for the rules of one class and one range of ports. Groups form
// unchanging lists, the most specific first.
type group struct {
	next  *group
	scope scope
	// These are the class's mask, which is all of it for IPv4.
	addrMask4, tagMask uint64

	ports  portRange
	class  class
	flow   uint16 // if the class is settled, and so has only one rule that counts
	ranges uint16 // how many different ranges the list has from here on
}

// link puts a group that no reader can see yet before a list.
func (g *group) link(rest *group) {
	g.next = rest
	g.ranges = 0
	if rest != nil {
		g.ranges = rest.ranges
	}
	isRange := g.ports.first != g.ports.last && g.ports != everyPort
	if isRange && (rest == nil || rest.ports != g.ports) {
		g.ranges++
	}
}

// A scope tells a group's leaves from all others. It is never 0, and its bits are
// spread so that it can salt a hash.
type scope uint64

func newGroup(c carrier, v6 bool, ports portRange, asks class) group {
	var mask key
	asks.mask(&mask, false)
	const tunnelBits, classBits = 3, 12
	id := uint64(c.port)<<32 | uint64(ports.first)<<16 | uint64(ports.last)
	id = id<<tunnelBits | uint64(c.tunnel)
	id = id<<classBits | uint64(asks)
	id = id<<1 | uint64(familyIndex(v6))
	// An odd factor keeps different numbers different.
	return group{scope: scope(id * root2), addrMask4: mask.addrs[0], tagMask: mask.tags, ports: ports, class: asks}
}

// A listEdit puts one group in many lists, or takes it out. Lists that shared
// their ends still do afterwards.
type listEdit struct {
	group  group
	remove bool
	done   map[*group]*group

	crowdedPort int // one that the edit left in over MaxRanges ranges, or 0
}

func (e *listEdit) apply(list *group) *group {
	if edited, ok := e.done[list]; ok {
		return edited
	}
	order := 1
	if list != nil {
		order = cmp.Or(list.ports.compare(e.group.ports), cmp.Compare(e.group.class, list.class))
	}
	head, rest := e.group, list
	switch {
	case order < 0:
		head = *list
		rest = e.apply(list.next)
	case e.remove:
		return list.next
	case order == 0:
		rest = list.next
	}
	head.link(rest)
	if e.done != nil {
		e.done[list] = &head
	}
	return &head
}
