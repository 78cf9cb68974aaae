package socket

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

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

func (d *Device) countAttachments(counts map[attachment]int, r flow.Rule, by int) map[attachment]int {
	if counts == nil {
		counts = map[attachment]int{}
	}
	names := d.opts.Interfaces
	if r.Interface != "" || len(names) == 0 {
		names = []string{r.Interface}
	}
	for _, name := range names {
		adjust(counts, attachment{name, r.VLAN}, by)
	}
	return counts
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
	zones, groups := map[int]bool{}, map[int]bool{}
	wanted := e.groups
	if needsZone(e.addr) {
		wanted = e.zones // which include the groups
	}
	for a := range wanted {
		link, err := links.resolve(a, e.addr)
		if err == nil && needsZone(e.addr) {
			zones[link] = true
			err = d.provideZone(e, link)
		}
		if err == nil && e.groups[a] > 0 {
			groups[link] = true
			err = e.join(link)
		}
		if err != nil {
			failures[a] = err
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
			if !groups[link] && !standsIn(link) {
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

// join makes e a member of its multicast group on a link; 0 lets the kernel choose.
func (e *endpoint) join(link int) error {
	s := e.socketOn(link)
	if s.joined[link] {
		return nil
	}
	if s.joined[0] { // the kernel's choice may be this link, and leaving later would undo both
		s.leave(0)
	}
	switch err := s.setMembership(unix.IP_ADD_MEMBERSHIP, unix.IPV6_JOIN_GROUP, link); {
	case err == nil:
	case err == unix.ENODEV && link == 0:
		return fmt.Errorf("joining %v: %w; %s", e.addr, err, noRouteAdvice)
	case err == unix.ENOBUFS || err == unix.ENOMEM:
		return fmt.Errorf("joining %v: %w; raise net.ipv4.igmp_max_memberships or net.core.optmem_max", e.addr, err)
	default:
		return fmt.Errorf("joining %v: %w", e.addr, err)
	}
	if s.joined == nil {
		s.joined = map[int]bool{}
	}
	s.joined[link] = true
	return nil
}

// leave also frees the socket's record of a link that has gone, which counts
// against net.ipv4.igmp_max_memberships.
func (s *socket) leave(link int) {
	_ = s.setMembership(unix.IP_DROP_MEMBERSHIP, unix.IPV6_LEAVE_GROUP, link) // fails only if it is no member
	delete(s.joined, link)
}

func (s *socket) setMembership(option4, option6, link int) error {
	if s.addr.Is6() {
		return unix.SetsockoptIPv6Mreq(s.fd, unix.SOL_IPV6, option6, &unix.IPv6Mreq{Multiaddr: s.addr.As16(), Interface: uint32(link)})
	}
	return unix.SetsockoptIPMreqn(s.fd, unix.SOL_IP, option4, &unix.IPMreqn{Multiaddr: s.addr.As4(), Ifindex: int32(link)})
}
