package classify

import (
	"cmp"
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
	m := Lower(r)
	if entry, ok := e.table.index.overlapping(patternOf(&m), &r); ok || r.Tunnel == flow.NoTunnel {
		return entry, ok
	}
	// A whole tunnel and a datagram within it have only these fields in common.
	other := Match{Outer: Outer{VLAN: r.VLAN}, Tunnel: m.Tunnel}
	other.Tunnel.Whole = !m.Tunnel.Whole
	return e.table.index.overlapping(patternOf(&other), &r)
}

// byPrecedence orders entries that have the same Match.
func byPrecedence(a, b Entry) int {
	named := func(e Entry) int { return min(len(e.Rule.Interface), 1) }
	return cmp.Or(named(b)-named(a), cmp.Compare(a.Flow, b.Flow))
}

// replace changes the entries that have m as their Match. The first takes its packets.
func (e *Editor) replace(m *Match, old, entries []Entry) {
	e.table.index = e.table.index.with(&item{*patternOf(m), entries})
	for _, family := range [...]Family{IPv4, IPv6} {
		if m.family() != AnyFamily && m.family() != family {
			continue
		}
		s, c := spaceOf(m.Tunnel.Kind, family == IPv6), m.class()
		k, added := m.key(s.v6()), 0
		if len(old) > 0 {
			e.table.hash.delete(&k, scopeOf(s, c), e.version)
			added--
		}
		if len(entries) > 0 {
			e.table.hash.insert(leaf{key: k, scope: scopeOf(s, c), flow: entries[0].Flow}, e.version)
			added++
		}
		e.countLeaves(s, c, m.Inner.Port, added)
	}
}

// countLeaves brings a list of classes up to date, and the shortcuts that follow from it.
func (e *Editor) countLeaves(s space, c class, port uint16, added int) {
	if c&byDatagram == 0 {
		e.table.whole[s] = e.table.whole[s].plus(c, added)
		return
	}
	ports := e.ports(s)
	if c&byPort == 0 {
		ports.anyPort = ports.anyPort.plus(c, added)
		if shortcut := e.shortcut(ports.anyPort, s, 0, Search); shortcut != ports.unnamed() {
			ports.setUnnamed(shortcut)
		}
		return
	}
	page, low := ports.page(uint8(port>>8)), uint8(port)
	page.classes[low] = page.classes[low].plus(c, added)
	page.shortcuts[low] = e.shortcut(page.classes[low], s, port, ports.unnamed())
}

// ports returns a space's Ports, such that e may write it.
func (e *Editor) ports(s space) *Ports {
	if e.table.ports[s].version != e.version {
		e.table.ports[s] = new(*e.table.ports[s])
		e.table.ports[s].version = e.version
	}
	return e.table.ports[s]
}

func (e *Editor) shortcut(list *classes, s space, port uint16, ifEmpty Shortcut) Shortcut {
	switch {
	case list == nil:
		return ifEmpty
	case list.class&^settledByPort != 0:
		return Search | Shortcut(list.class)
	}
	return e.table.hash.find(&key{tags: uint64(port)}, scopeOf(s, list.class)).flow
}
