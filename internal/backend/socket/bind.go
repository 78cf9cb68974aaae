package socket

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

// An endpointList holds endpoints once each, in the order in which they came.
type endpointList struct {
	list []*endpoint
	seen map[*endpoint]bool
}

func (l *endpointList) add(e *endpoint) {
	if l.seen == nil {
		l.seen = map[*endpoint]bool{}
	}
	if !l.seen[e] {
		l.seen[e] = true
		l.list = append(l.list, e)
	}
}

// adjust changes a count, and keeps no zeros.
func adjust[K comparable](counts map[K]int, key K, by int) {
	counts[key] += by
	if counts[key] == 0 {
		delete(counts, key)
	}
}

func namesLink(r flow.Rule) bool { return r.VLAN != 0 || r.Interface != "" }

// Bind opens the sockets that rules need, and admits nothing new. A rule that is
// bound twice must be released twice. After an error nothing has changed.
func (d *Device) Bind(rules []flow.Rule) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.bind(rules)
}

func (d *Device) bind(rules []flow.Rule) error {
	if d.closed {
		return net.ErrClosed
	}
	if err := d.requireLinks(rules); err != nil {
		return err
	}
	if err := d.provide(d.countBound(rules, 1)); err != nil {
		d.release(rules)
		return err
	}
	return nil
}

// countBound returns the endpoints whose counts it changed.
func (d *Device) countBound(rules []flow.Rule, by int) []*endpoint {
	var changed endpointList
	for _, r := range rules {
		if d.bound[r]+by < d.added[r] {
			continue // it is not bound, or is still in use
		}
		adjust(d.bound, r, by)
		for _, b := range d.bindings(r) {
			e := d.endpointFor(b)
			changed.add(e)
			e.bound += by
			if namesLink(r) {
				e.linkRules += by
			}
			if needsZone(e.addr) {
				e.zones = d.countAttachments(e.zones, r, by)
			}
		}
	}
	return changed.list
}

// provide gives endpoints the sockets that they lack.
func (d *Device) provide(endpoints []*endpoint) (err error) {
	// A socket in front of a working wildcard takes its packets, and would lose
	// them if the call then failed. So those are bound last, when little else can fail.
	var last [][]*socket
	defer func() {
		for _, sockets := range last {
			d.closeSockets(sockets)
		}
	}()
	var wildcards []*endpoint
	for _, e := range endpoints {
		if err := e.updateByLink(); err != nil {
			return err
		}
		switch w := e.shadowed(); {
		case needsZone(e.addr):
			err = d.attachOrFail(e)
		case len(e.sockets) > 0:
		case w != nil && w.admitting:
			var sockets []*socket
			sockets, err = d.makeSockets(e, 0)
			last = append(last, sockets)
		case e.gre:
			err = d.openRaw(e)
		case e.specific():
			err = d.openSockets(e, 0)
		default:
			err = d.openSockets(e, 0)
			wildcards = append(wildcards, e)
		}
		if err != nil {
			return err
		}
	}
	for len(last) > 0 {
		sockets := last[0]
		last = last[1:]
		if err := d.bindSockets(sockets[0].endpoint, sockets); err != nil {
			return err
		}
	}
	for _, w := range wildcards {
		d.bindHostAddresses(w)
	}
	return nil
}

// openRaw only warns of a failure if bypass devices take most of the GRE.
func (d *Device) openRaw(e *endpoint) error {
	err := d.openSockets(e, 0)
	if err != nil && !d.opts.Spread {
		d.warn("GRE that is fragmented or sent from this host will not arrive: %v", errors.Unwrap(err))
		return nil
	}
	return err
}

// updateByLink has packets come with their link if a rule that e serves asks for it.
func (e *endpoint) updateByLink() (err error) {
	w := e.shadowed()
	byLink := e.linkRules > 0 || w != nil && w.linkRules > 0
	if byLink == e.byLink.Load() {
		return nil
	}
	e.byLink.Store(byLink)
	if !e.specific() { // a wildcard's own sockets always ask
		for _, other := range e.siblings.specific {
			err = errors.Join(err, other.updateByLink())
		}
	} else if byLink {
		for _, s := range e.sockets {
			err = errors.Join(err, s.askForArrival())
		}
	}
	return err
}

// bindHostAddresses puts sockets for a few of the host's addresses in front of a
// new wildcard. They need no control message to tell the destination, which saves
// about a tenth of a packet's cost. Whatever they miss reaches the wildcard, so
// neither a failure nor a change of addresses does any harm.
func (d *Device) bindHostAddresses(w *endpoint) {
	const maxEndpoints, maxAddresses = 32, 4 // each costs a descriptor a tile
	if !d.opts.Spread || w.linkRules > 0 || len(d.endpoints) >= maxEndpoints {
		return
	}
	addrs := d.links.Load().addresses(w.addr.Is6())
	for _, addr := range addrs[:min(len(addrs), maxAddresses)] {
		b := binding{addr: addr, port: w.port}
		if d.endpoints[b] != nil || len(d.endpoints) >= maxEndpoints {
			continue
		}
		e := d.endpointFor(b)
		if d.openSockets(e, 0) != nil {
			d.closeEndpoints([]*endpoint{e}, nil)
		}
	}
}

// BindFree is Bind for a rule with no port. It returns the rule with a free one.
func (d *Device) BindFree(rule flow.Rule) (flow.Rule, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// A port that is free on IPv4 may be taken on IPv6, or a moment later.
	const attempts = 32
	for range attempts {
		number, err := freePort()
		if err != nil {
			return rule, err
		}
		if d.ports[binding{addr: unspecified(true), port: number}] != nil {
			continue
		}
		rule.Port = number
		if err := d.bind([]flow.Rule{rule}); !errors.Is(err, host.ErrInUse) {
			return rule, err
		}
	}
	return rule, fmt.Errorf("finding a free port: %d in a row were %w; widen net.ipv4.ip_local_port_range", attempts, host.ErrInUse)
}

// freePort has the kernel pick a port that no IPv4 socket has.
func freePort() (uint16, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, socketError(err, unix.SOCK_DGRAM)
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{}); err != nil {
		return 0, fmt.Errorf("finding a free port: %w; widen net.ipv4.ip_local_port_range", err)
	}
	name, err := unix.Getsockname(fd)
	if err != nil {
		return 0, fmt.Errorf("finding a free port: %w", err)
	}
	return uint16(name.(*unix.SockaddrInet4).Port), nil
}

// Release undoes Bind for rules that have been removed, or were never added.
// Packets still in a socket that closes are counted in Drops, and datagrams queued
// to leave by it are sent. A socket in front of a wildcard may hold the
// wildcard's packets at any moment, so it stays for as long as that does.
func (d *Device) Release(rules []flow.Rule) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.release(rules)
}

func (d *Device) release(rules []flow.Rule) {
	var affected endpointList
	for _, e := range d.countBound(rules, -1) {
		affected.add(e)
		if !e.specific() && e.bound == 0 {
			for _, other := range e.siblings.specific {
				affected.add(other)
			}
		}
	}
	var unneeded []*endpoint
	for _, e := range affected.list {
		w := e.shadowed()
		if e.bound == 0 && (w == nil || w.bound == 0 || len(e.sockets) == 0) {
			unneeded = append(unneeded, e)
			continue
		}
		_ = e.updateByLink() // only asking can fail, and this can only stop it
		if needsZone(e.addr) {
			d.attachOrRetry(e)
		}
	}
	d.closeEndpoints(unneeded, rules)
}
