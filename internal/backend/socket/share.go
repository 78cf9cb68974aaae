package socket

import (
	"errors"
	"maps"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// A rule for one address needs no sockets of its own while another rule takes
// every address on its ports. It is then a guest of the wildcard's sockets, and
// the rest of this package sees it without its address.

// A guest counts the calls that have named its rule.
type guest struct{ bound, added int }

func withoutAddress(r flow.Rule) flow.Rule {
	r.Addr = unspecified(r.Addr.Is6())
	return r
}

// countHosts notes the wildcards that rules other than guests keep open.
func (d *Device) countHosts(hosts map[binding]int, r flow.Rule, by int) {
	for _, b := range d.bindings(r) {
		if !b.specific() {
			adjust(hosts, b, by)
		}
	}
}

// hosted reports whether each of a rule's ports has a wildcard, now or among those coming.
func (d *Device) hosted(r flow.Rule, coming map[binding]int) bool {
	for _, b := range d.bindings(r) {
		if !b.specific() || d.hosts[b.wildcard()]+coming[b.wildcard()] == 0 {
			return false
		}
	}
	return true
}

// admitGuests decides which new rules are guests.
func (d *Device) admitGuests(rules []flow.Rule) {
	if !slices.ContainsFunc(rules, canBeGuest) {
		return
	}
	coming := map[binding]int{}
	for _, r := range rules {
		d.countHosts(coming, r, 1)
	}
	for _, r := range rules {
		if canBeGuest(r) && d.guests[r] == nil && d.bound[r] == 0 && d.hosted(r, coming) && !isBroadcast(r.Addr) {
			d.guests[r] = new(guest)
		}
	}
}

func canBeGuest(r flow.Rule) bool {
	unicast := backend.Specific(r.Addr).IsValid() && !r.Addr.IsMulticast() && !needsZone(r.Addr)
	return unicast && r.Tunnel == flow.NoTunnel && !r.AnyPort && !r.HasTile
}

// countGuestsBound returns the rules as the sockets know them.
func (d *Device) countGuestsBound(rules []flow.Rule, by int) (known []flow.Rule) {
	for _, r := range rules {
		g := d.guests[r]
		switch {
		case g == nil:
			known = append(known, r)
		case g.bound+by >= g.added:
			known = append(known, withoutAddress(r))
			g.bound += by
			if g.bound == 0 {
				delete(d.guests, r)
			}
		}
	}
	return known
}

// asKnown returns the rules as the sockets know them.
func (d *Device) asKnown(rules []flow.Rule) []flow.Rule {
	known := slices.Clone(rules)
	for i, r := range rules {
		if d.guests[r] != nil {
			known[i] = withoutAddress(r)
		}
	}
	return known
}

func (d *Device) countGuestsAdded(rules []flow.Rule, by int) {
	for _, r := range rules {
		if g := d.guests[r]; g != nil {
			g.added = max(g.added+by, 0)
		} else if d.added[r]+by >= 0 {
			d.countHosts(d.hosts, r, by)
		}
	}
}

// evictGuests gives sockets of their own to the guests whose hosts have gone, so
// that the rest of the port goes back to the kernel. The wildcard closes at the
// next Release, after the tiles have drained it.
func (d *Device) evictGuests() error {
	var bound, added []flow.Rule
	for _, r := range slices.Collect(maps.Keys(d.guests)) {
		if g := d.guests[r]; g.added > 0 && !d.hosted(r, nil) {
			bound = append(bound, slices.Repeat([]flow.Rule{r}, g.bound)...)
			added = append(added, slices.Repeat([]flow.Rule{r}, g.added)...)
		}
	}
	if len(bound) == 0 {
		return nil
	}
	if err := d.bind(bound); err != nil {
		return err
	}
	if err := d.add(added); err != nil {
		d.release(bound)
		return errors.Join(errors.New("a wildcard socket stays open"), err)
	}
	err := d.remove(d.asKnown(added))
	d.evicted = append(d.evicted, d.asKnown(bound)...)
	for _, r := range bound {
		delete(d.guests, r)
	}
	return err
}
