package classify

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/millrace-io/millrace/flow"
)

// A version marks the parts that an editor has copied since it last gave out a
// table. No reader can see those, so it changes them in place.
type version uint64

var lastVersion atomic.Uint64

func newVersion() version { return version(lastVersion.Add(1)) }

// An Editor makes a changed copy of a table. Each change copies a few pages,
// however many rules there are.
type Editor struct {
	table   Table
	version version
	err     error
}

// Edit starts from t's own entries, without those of a fallback.
func (t *Table) Edit() *Editor {
	e := &Editor{table: *t, version: newVersion()}
	e.table.fallback = nil
	return e
}

// Table returns the entries so far. The editor stays usable.
func (e *Editor) Table() *Table {
	e.version = newVersion()
	return new(e.table)
}

// Add adds an entry, whose rule must be valid.
func (e *Editor) Add(entry Entry) {
	m := Lower(entry.Rule)
	old := e.table.index.entriesOf(patternOf(&m))
	at, _ := slices.BinarySearchFunc(old, entry, byPrecedence)
	e.replace(&m, old, slices.Concat(old[:at], []Entry{entry}, old[at:]))
}

// Err reports whether an Add has gone beyond MaxRanges. The table is right even so,
// but a caller that takes rules from a user should ask after each, and stop.
func (e *Editor) Err() error { return e.err }

// Remove undoes one Add of an equal entry, if there was one.
func (e *Editor) Remove(entry Entry) {
	m := Lower(entry.Rule)
	old := e.table.index.entriesOf(patternOf(&m))
	if at := slices.Index(old, entry); at >= 0 {
		e.replace(&m, old, slices.Concat(old[:at], old[at+1:]))
	}
}

// Overlapping returns an entry whose rule overlaps r.
func (e *Editor) Overlapping(r flow.Rule) (Entry, bool) {
	for entry := range e.AllOverlapping(r) {
		return entry, true
	}
	return Entry{}, false
}

// AllOverlapping yields each entry whose rule overlaps r, in no stated order.
func (e *Editor) AllOverlapping(r flow.Rule) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		for _, m := range e.table.rivalsOf(r) {
			if !e.table.index.overlapping(patternOf(&m), &r, yield) {
				return
			}
		}
	}
}

// rivalsOf returns what r asks, in the terms of each kind of rule that could overlap it.
func (t *Table) rivalsOf(r flow.Rule) []Match {
	m := Lower(r)
	rivals := []Match{m}
	outerPorts, outerSrc := m.ports(), r.Src
	if r.Tunnel != flow.NoTunnel {
		// A whole tunnel and a datagram within it have only these fields in common.
		other := Match{Outer: Outer{VLAN: r.VLAN, Port: m.Outer.Port}, Tunnel: m.Tunnel}
		other.Tunnel.Whole = !m.Tunnel.Whole
		rivals = append(rivals, other)
		if m.Outer.Port == 0 {
			return rivals
		}
		outerPorts, outerSrc = portRange{m.Outer.Port, m.Outer.Port}, m.Outer.Src
		rivals = append(rivals, Lower(flow.Rule{Port: m.Outer.Port, Src: outerSrc, VLAN: r.VLAN}))
	}
	for _, set := range t.tunnelsOn(outerPorts) {
		if set.tunnel == r.Tunnel {
			continue
		}
		inside := Match{Outer: Outer{VLAN: r.VLAN, Port: set.port}, Tunnel: Tunnel{Kind: set.tunnel, Key: r.Key, HasKey: r.HasKey}}
		whole := inside
		whole.Tunnel.Whole = true
		whole.Outer.Src = outerSrc
		rivals = append(rivals, inside, whole)
	}
	return rivals
}

// byPrecedence orders entries that have the same Match.
func byPrecedence(a, b Entry) int {
	named := func(e Entry) int { return min(len(e.Rule.Interface), 1) }
	return cmp.Or(named(b)-named(a), cmp.Compare(a.Flow, b.Flow))
}

// replace changes the entries that have m as their Match. The first takes its packets.
func (e *Editor) replace(m *Match, old, entries []Entry) {
	e.table.index = e.table.index.with(&item{*patternOf(m), entries})
	set := *e.table.rulesOf(m.carrier())
	set.carrier = m.carrier()
	set.entries += len(entries) - len(old)
	for _, family := range [...]Family{IPv4, IPv6} {
		if m.family() == AnyFamily || m.family() == family {
			e.replaceLeaf(&set, m, family == IPv6, old, entries)
		}
	}
	e.store(&set)
}

func (e *Editor) replaceLeaf(set *ruleSet, m *Match, v6 bool, old, entries []Entry) {
	edit := listEdit{group: newGroup(set.carrier, v6, m.ports(), m.class())}
	k, s, added := m.key(v6), edit.group.scope, 0
	if len(old) > 0 {
		e.table.hash.delete(&k, s, v6, e.version)
		added--
	}
	if len(entries) > 0 {
		edit.group.flow = entries[0].Flow
		e.table.hash.insert(&k, s, v6, flowBits(entries[0].Flow), e.version)
		added++
	}
	// A group may be on every port, so the lists change only when they must.
	if m.class().settled() {
		edit.remove = len(entries) == 0
	} else {
		before, after := e.countLeaves(s, added)
		if before > 0 && after > 0 {
			return
		}
		edit.remove = after == 0
	}
	if family := familyIndex(v6); m.Tunnel.Whole {
		set.whole[family] = edit.apply(set.whole[family])
	} else {
		set.ports[family] = set.ports[family].edited(&edit, e.version)
	}
	if edit.crowdedPort != 0 && !edit.remove {
		e.err = fmt.Errorf("port %d is in more than %d different ranges; use fewer ranges that overlap", edit.crowdedPort, MaxRanges)
	}
}

// countLeaves notes that a group has more leaves, or fewer.
func (e *Editor) countLeaves(s scope, added int) (before, after int) {
	sizes := &e.table.groupSizes
	var none key
	if l := sizes.find(&none, s, false); l != nil {
		before = int(l.value)
		sizes.delete(&none, s, false, e.version)
	}
	after = before + added
	if after > 0 {
		sizes.insert(&none, s, false, uint32(after), e.version)
	}
	return before, after
}

// store puts a changed set in the table.
func (e *Editor) store(set *ruleSet) {
	t := &e.table
	if set.port == 0 {
		t.overIP[set.tunnel] = *set
		return
	}
	if t.overUDPVersion != e.version {
		t.overUDP = slices.Clone(t.overUDP)
		t.overUDPVersion = e.version
	}
	switch at, found := t.findOverUDP(set.carrier); {
	case !found:
		t.overUDP = slices.Insert(t.overUDP, at, *set)
	case set.entries == 0:
		t.overUDP = slices.Delete(t.overUDP, at, at+1)
	default:
		t.overUDP[at] = *set
		return
	}
	// The fast paths must not take the port's datagrams for plain ones.
	port := portRange{set.port, set.port}
	mark := listEdit{group: group{ports: port, class: opensTunnel}, remove: len(t.tunnelsOn(port)) == 0}
	plain := &t.overIP[flow.NoTunnel]
	for family, ports := range plain.ports {
		plain.ports[family] = ports.edited(&mark, e.version)
	}
}
