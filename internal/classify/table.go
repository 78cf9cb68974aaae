// Package classify gives each received frame its verdict: a flow, or a reason
// for dropping it. Every back end uses it, so they all agree, and a device may
// steer more than the rules name.
//
// Where rules overlap, the most specific one takes the packet. The first of
// these that only one of two rules has makes it the more specific:
//
//  1. a tunnel, rather than the plain UDP that carries it; VXLAN before Geneve
//  2. udp:, rather than a whole tunnel
//  3. fewer ports; of two ranges of one size, the lower
//  4. a destination address
//  5. the longer source prefix
//  6. a key
//  7. a VLAN
//  8. a family
//  9. an interface
//  10. the lower flow number
//
// Most datagrams are settled by their port alone, in [Ports]. For the rest,
// rules that have the same ports and ask about the same fields form a group, and
// a search makes one lookup in a hash table for each group on the port, the most
// specific first (tuple space search). So its cost follows the number of groups
// on one port, not of rules.
package classify

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
)

// MaxFlows bounds flow numbers.
const MaxFlows = 1 << 14

// MaxRanges bounds the different ranges that hold any one port. The time to add a
// range grows with their number. See [Editor.Err].
const MaxRanges = 256

// An Entry is a rule and the number of its flow. A flow may have many rules.
type Entry struct {
	Rule flow.Rule
	Flow uint16
}

// A Table is an unchanging set of rules. It shares most of its memory with the
// table that it was edited from. It takes every packet to have arrived on the
// interface that a rule names.
type Table struct {
	overIP   [flow.ERSPAN + 1]ruleSet // by tunnel
	overUDP  []ruleSet                // sorted by port, and then by tunnel
	hash     hashTable
	fallback *Table

	// Only editors use these.
	index          *node
	groupSizes     hashTable // the number of leaves in each scope whose class is not settled
	overUDPVersion version
}

// New builds a table of valid rules.
func New(entries []Entry) *Table {
	empty := Table{hash: newHashTable(), groupSizes: newHashTable()}
	for tunnel := range empty.overIP {
		empty.overIP[tunnel] = noRules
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
	Src, Dst  netip.Addr
	Port      uint16
	Tunnel    flow.Tunnel
	OuterPort uint16 // of a tunnel over UDP
	VLAN      uint16
	Key       uint32
	HasKey    bool
}

// Find returns the flow that takes d. It leaves out rules for whole tunnels, and
// those for a tunnel that d itself may carry.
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
	known := byFamily | classIf(!addr.IsUnspecified(), byDst)
	return id, ok && asked&^known == 0
}

// find searches t and then its fallbacks, among the classes that have all of needs.
func (t *Table) find(d *Datagram, needs class) (id uint16, asked class, ok bool) {
	c, v6 := carrier{d.OuterPort, d.Tunnel}, d.Dst.Is6()
	if id = t.rulesOf(c).ports[familyIndex(v6)].At(d.Port); id < Search && needs == 0 {
		return id, 0, true
	}
	k := d.key(v6)
	for ; t != nil && !ok; t = t.fallback {
		var more class
		id, more, ok = t.search(t.rulesOf(c).ports[familyIndex(v6)].groupsAt(d.Port), &k, v6, needs)
		asked = asked.with(more)
	}
	return id, asked, ok
}

// search also returns the fields that it asked about. Any key that agrees with k
// on those gets the same answer.
func (t *Table) search(list *group, k *key, v6 bool, needs class) (id uint16, asked class, ok bool) {
	for g := list; g != nil; g = g.next {
		if g.class == opensTunnel {
			asked |= opensTunnel
			continue
		}
		if g.class&needs != needs {
			continue
		}
		asked = asked.with(g.class)
		if g.class.settled() {
			return g.flow, asked, true
		}
		if l := t.probe(g, k, v6); l != nil {
			return uint16(l.value), asked, true
		}
	}
	return 0, asked, false
}

// probe returns the leaf of g that takes k, or nil.
func (t *Table) probe(g *group, k *key, v6 bool) *leaf {
	if !v6 {
		addrs, tags := k.addrs[0]&g.addrMask4, k.tags&g.tagMask
		return chain(t.hash.pages, hash4(addrs, salt(tags, g.scope))).find4(addrs, tags, g.scope)
	}
	var masked key
	g.class.mask(&masked, true)
	masked.and(k)
	return t.hash.find(&masked, g.scope, true)
}
