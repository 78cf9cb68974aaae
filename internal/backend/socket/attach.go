package socket

import (
	"errors"
	"maps"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
)

// An attachment names the link on which a group is joined, or a link-local
// address is bound. Which link that is can change at any time.
type attachment struct {
	name string // empty to let the host's addresses and routes decide
	vlan uint16
}

// attachments returns the links on which a rule takes packets.
func (d *Device) attachments(r flow.Rule) (list []attachment) {
	names := d.opts.Interfaces
	if r.Interface != "" || len(names) == 0 {
		names = []string{r.Interface}
	}
	for _, name := range names {
		list = append(list, attachment{name, r.VLAN})
	}
	return list
}

func (d *Device) countZones(e *endpoint, r flow.Rule, by int) {
	if e.zones == nil {
		e.zones = map[attachment]int{}
	}
	for _, a := range d.attachments(r) {
		adjust(e.zones, a, by)
	}
}

// attachOrFail is for new rules. It returns a failure that e did not have before,
// unless the cause is an interface that has gone: that must not hold up the others.
func (d *Device) attachOrFail(e *endpoint) error {
	newFailure := func(failures map[attachment]error) error {
		for a, err := range failures {
			if e.failures[a] == nil && !errors.Is(err, host.ErrNoLink) {
				return err
			}
		}
		return nil
	}
	failures := d.attach(e)
	if newFailure(failures) != nil { // the caller may have changed the host a moment ago
		if err := d.refreshLinks(); err != nil {
			return errors.Join(newFailure(failures), err)
		}
		failures = d.attach(e)
	}
	if err := newFailure(failures); err != nil {
		return err
	}
	d.noteFailures(e, failures)
	return nil
}

func (d *Device) attachOrRetry(e *endpoint) { d.noteFailures(e, d.attach(e)) }

// cause returns the error that err wraps at its root.
func cause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

// noteFailures reports those whose cause is new, and has them all retried.
func (d *Device) noteFailures(e *endpoint, failures map[attachment]error) {
	kind := backend.SteeringStale
	if e.addr.IsMulticast() {
		kind = backend.JoinFailed
	}
	for a, err := range failures {
		if !errors.Is(e.failures[a], cause(err)) {
			d.cfg.Report(backend.Event{Kind: kind, Tile: -1, Interface: a.name, Err: err})
		}
	}
	e.failures = failures
	if len(failures) == 0 {
		delete(d.failing, e)
		return
	}
	d.failing[e] = true
	signal(d.retry)
}

// attach gives e the zones and memberships that its rules need on the host as it
// is now, and then gives up the others.
func (d *Device) attach(e *endpoint) (failures map[attachment]error) {
	d.attached[e] = true
	links := d.links.Load()
	failures = map[attachment]error{}
	zones, groups := map[int]bool{}, map[int][]attachment{}
	wanted := maps.Keys(e.groups)
	if needsZone(e.addr) {
		wanted = maps.Keys(e.zones) // which include the groups
	}
	for a := range wanted {
		link, err := links.resolve(a, e.addr)
		if err == nil && needsZone(e.addr) {
			zones[link] = true
			err = d.provideZone(e, link)
		}
		if err != nil {
			failures[a] = err
		} else if e.groups[a] != nil {
			groups[link] = append(groups[link], a)
		}
	}
	for link, attachments := range groups {
		sources := sourceSet{}
		for _, a := range attachments {
			maps.Copy(sources, e.groups[a])
		}
		if err := d.join(e, link, sources.list()); err != nil {
			for _, a := range attachments {
				failures[a] = err
			}
		}
	}
	// A link that works is not given up for one that does not.
	standsIn := func(link int) bool { return len(failures) > 0 && links.has(link) }
	if needsZone(e.addr) {
		d.closeZones(e, func(zone int) bool {
			return zones[zone] || standsIn(zone) || e.shadowed() != nil && links.has(zone)
		})
	}
	for _, s := range e.sockets {
		for _, link := range slices.Collect(maps.Keys(s.joined)) {
			if groups[link] == nil && !standsIn(link) {
				s.leave(link)
			}
		}
	}
	return failures
}

// socketOn returns a socket of e's that can receive from a link, or nil.
func (e *endpoint) socketOn(link int) *socket {
	for _, s := range e.sockets {
		if s.zone == 0 || s.zone == link {
			return s
		}
	}
	return nil
}

func (d *Device) provideZone(e *endpoint, link int) error {
	if e.socketOn(link) != nil {
		return nil
	}
	return d.openSockets(e, link)
}
