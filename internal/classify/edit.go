package classify

import (
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// An Editor makes a changed copy of a table.
type Editor struct{ entries []Entry }

// Edit starts from t's own entries, without those of a fallback.
func (t *Table) Edit() *Editor { return &Editor{slices.Clone(t.entries)} }

// Add adds an entry.
func (e *Editor) Add(entry Entry) { e.entries = append(e.entries, entry) }

// Remove undoes one Add of an equal entry, if there was one.
func (e *Editor) Remove(entry Entry) {
	if i := slices.Index(e.entries, entry); i >= 0 {
		e.entries = slices.Delete(e.entries, i, i+1)
	}
}

// Overlapping returns an entry whose rule overlaps r.
func (e *Editor) Overlapping(r flow.Rule) (Entry, bool) {
	for _, entry := range e.entries {
		if entry.Rule.Overlaps(r) {
			return entry, true
		}
	}
	return Entry{}, false
}

// Table returns the entries so far. The editor stays usable.
func (e *Editor) Table() *Table { return New(e.entries) }

// Or returns a table that asks fallback about what t gives to no flow.
func (t *Table) Or(fallback *Table) *Table {
	both := *t
	if t.fallback != nil {
		fallback = t.fallback.Or(fallback)
	}
	both.fallback = fallback
	return &both
}

// FindOnSocket is Find, but gives multicast only to a rule that names the group.
func (t *Table) FindOnSocket(d *Datagram) (id uint16, ok bool) {
	if id, ok = t.Find(d); ok && d.Dst.IsMulticast() {
		other := *d
		other.Dst = netip.IPv4Unspecified()
		if d.Dst.Is6() {
			other.Dst = netip.IPv6Unspecified()
		}
		_, byWildcard := t.Find(&other)
		ok = !byWildcard
	}
	return id, ok
}

// OnlyFlow returns the flow to which FindOnSocket gives all that a socket bound
// to addr and port receives, if it is easy to tell that there is one.
func (t *Table) OnlyFlow(addr netip.Addr, port uint16) (id uint16, ok bool) {
	return t.FindOnSocket(&Datagram{Dst: addr, Port: port})
}

// MeantForFlow reports whether a tunnel's frame that Frame refused was meant for a flow.
func (t *Table) MeantForFlow(frame []byte, reason drop.Reason) bool {
	switch reason {
	case drop.NoFlow:
		return false
	case drop.BadIPChecksum, drop.BadUDPChecksum, drop.BadGREChecksum:
		return true // these are checked only once a flow is found
	}
	var h packet.Headers
	h.Parse(frame)
	port, ok := h.ClaimedPort(frame)
	if ok {
		_, ok = t.Find(datagramOf(frame, &h, &h.Inner, &Datagram{Port: port}))
	}
	return ok
}
