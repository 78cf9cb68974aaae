// Package classify gives each received frame its verdict: a flow, or a reason
// for dropping it. Every back end uses it, so they all agree, and a device may
// steer more than the rules name.
//
// Where rules overlap, the most specific one takes the packet. The first of
// these that only one of two rules has makes it the more specific:
//
//  1. udp:, rather than a whole tunnel
//  2. a port
//  3. a destination address
//  4. the longer source prefix
//  5. a key
//  6. a VLAN
//  7. a family
//  8. an interface
//  9. the lower flow number
//
// Most datagrams are settled by their port alone, in [Ports]. For the rest,
// rules that ask about the same fields form a class, and a search makes one
// lookup in a hash table for each class on the port, the most specific first
// (tuple space search). So its cost follows the number of classes, not of rules.
package classify

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
)

// MaxFlows bounds flow numbers.
const MaxFlows = 1 << 14

// An Entry is a rule and the number of its flow. A flow may have many rules.
type Entry struct {
	Rule flow.Rule
	Flow uint16
}

// A Table is an unchanging set of rules. It shares most of its memory with the
// table that it was edited from. It takes every packet to have arrived on the
// interface that a rule names.
type Table struct {
	ports    [spaces]*Ports
	hash     hashTable
	whole    [spaces]*classes // by the family of the outer header
	index    *node
	fallback *Table
}

// New builds a table of valid rules.
func New(entries []Entry) *Table {
	empty := Table{hash: hashTable{pages: []*hashPage{&noLeaves}}}
	for s := range empty.ports {
		empty.ports[s] = noPorts
	}
	e := empty.Edit()
	for _, entry := range entries {
		e.Add(entry)
	}
	return e.Table()
}

// Or returns a table that asks fallback about what t gives to no flow.
func (t *Table) Or(fallback *Table) *Table {
	both := *t
	both.fallback = fallback
	if t.fallback != nil {
		both.fallback = t.fallback.Or(fallback)
	}
	return &both
}

// A Datagram is what rules can ask about one.
type Datagram struct {
	Src, Dst netip.Addr
	Port     uint16
	Tunnel   flow.Tunnel
	VLAN     uint16
	Key      uint32
	HasKey   bool
}

// Find returns the flow that takes d. It leaves out rules for whole tunnels.
func (t *Table) Find(d *Datagram) (id uint16, ok bool) {
	id, _, ok = t.find(d, 0)
	return id, ok
}

// FindOnSocket is Find, but gives multicast only to a rule that names the group.
func (t *Table) FindOnSocket(d *Datagram) (id uint16, ok bool) {
	id, _, ok = t.find(d, classIf(d.Dst.IsMulticast(), byDst))
	return id, ok
}

// OnlyFlow returns the flow to which FindOnSocket gives all that a socket bound
// to addr and port receives, if it is easy to tell that there is one.
func (t *Table) OnlyFlow(addr netip.Addr, port uint16) (id uint16, ok bool) {
	id, asked, ok := t.find(&Datagram{Dst: addr, Port: port}, classIf(addr.IsMulticast(), byDst))
	known := settledByPort | classIf(!addr.IsUnspecified(), byDst)
	return id, ok && asked&^known == 0
}

// find searches t and then its fallbacks, among the classes that have all of needs.
func (t *Table) find(d *Datagram, needs class) (id uint16, asked class, ok bool) {
	s := spaceOf(d.Tunnel, d.Dst.Is6())
	if id = t.ports[s].At(d.Port); id < Search && needs == 0 {
		return id, 0, true
	}
	k := d.key(s.v6())
	for ; t != nil && !ok; t = t.fallback {
		var more class
		id, more, ok = t.searchDatagram(s, &k, needs)
		asked = asked.with(more)
	}
	return id, asked, ok
}

func (t *Table) searchDatagram(s space, k *key, needs class) (id uint16, asked class, ok bool) {
	ports := t.ports[s]
	id, asked, ok = t.search(ports.classesAt(uint16(k.tags)), s, k, needs)
	if ok {
		return id, asked, true
	}
	id, more, ok := t.search(ports.anyPort, s, k, needs)
	return id, asked.with(more), ok
}

// search also returns the fields that it asked about. Any key that agrees with k
// on those gets the same answer.
func (t *Table) search(list *classes, s space, k *key, needs class) (id uint16, asked class, ok bool) {
	for ; list != nil; list = list.next {
		if list.class&needs != needs {
			continue
		}
		asked = asked.with(list.class)
		var masked key
		list.class.mask(&masked, s.v6())
		masked.and(k)
		if l := t.hash.find(&masked, scopeOf(s, list.class)); l != nil {
			return l.flow, asked, true
		}
	}
	return 0, asked, false
}
