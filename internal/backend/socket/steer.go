package socket

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
)

// Steer implements [backend.Device]. The sockets of rules that have gone admit
// nothing more, but stay open for the tiles to drain, until Retire. The kernel
// decides what is meant for this host, so the scope is not used.
func (d *Device) Steer(rules []flow.Rule, _ *backend.Scope) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range d.endpoints {
		e.reserved = false
	}
	opened, err := d.provide(rules)
	if err == nil {
		d.publish()
		err = d.admit(d.demandOf(rules))
	}
	if err != nil {
		d.remove(opened)
	}
	return err
}

// provide prepares the endpoints that rules need, and returns those it opened.
func (d *Device) provide(rules []flow.Rule) (opened []*endpoint, err error) {
	if slices.ContainsFunc(rules, func(r flow.Rule) bool { return r.VLAN != 0 || r.Addr.IsMulticast() && d.cfg.Interface != "" }) {
		if err := d.followLinks(); err != nil {
			return nil, err
		}
	}
	for _, r := range rules {
		if r.Tunnel == flow.NoTunnel && r.AnyPort && !d.opts.Companion {
			return opened, fmt.Errorf("%v: a socket cannot take every port; name the ports, or use the afxdp or mlx5 back end", r)
		}
		for _, b := range d.bindings(r) {
			e := d.endpoints[b]
			if e == nil {
				if e, err = d.openEndpoint(b, r.VLAN); err != nil && b.gre && d.opts.Companion {
					d.warn("GRE that is fragmented or sent from this host will not arrive: %v", errors.Unwrap(err))
					continue
				} else if err != nil {
					return opened, err
				}
				opened = append(opened, e)
			}
			// A standing rule whose interface has gone must not hold up the others.
			if err := d.join(e, r); err != nil && !slices.Contains(e.rules, r) {
				return opened, err
			}
		}
	}
	return append(opened, d.bindHostAddresses()...), nil
}

// bindHostAddresses puts sockets for a few of the host's addresses in front of
// each wildcard that has yet to admit a packet. They need no control message to
// tell the destination, which saves about a tenth of a packet's cost. Whatever
// they miss reaches the wildcard, so a failure does no harm.
func (d *Device) bindHostAddresses() (opened []*endpoint) {
	const maxEndpoints, maxAddresses = 32, 4 // each costs a descriptor a tile
	if d.opts.Companion || len(d.endpoints) >= maxEndpoints {
		return nil
	}
	wildcards := slices.DeleteFunc(slices.Collect(maps.Values(d.endpoints)), func(e *endpoint) bool {
		return e.gre || e.specific() || e.rules != nil
	})
	if len(wildcards) == 0 || d.readLinks() != nil {
		return nil
	}
	for _, w := range wildcards {
		addrs := d.links.Load().addresses(w.addr.Is6())
		for _, addr := range addrs[:min(len(addrs), maxAddresses)] {
			if b := (binding{addr: addr, port: w.port}); d.endpoints[b] == nil && len(d.endpoints) < maxEndpoints {
				if e, err := d.openEndpoint(b, 0); err == nil {
					opened = append(opened, e)
				}
			}
		}
	}
	return opened
}

func (d *Device) join(e *endpoint, r flow.Rule) error {
	if !e.addr.IsMulticast() {
		return nil
	}
	link, err := d.linkFor(e.addr, r.VLAN)
	if err != nil {
		return err
	}
	return e.join(link)
}

// admit opens the filters of the endpoints that serve a rule, and shuts the
// others. After an error they are as they were.
func (d *Device) admit(want demand) (err error) {
	var changed []*socket
	for _, e := range d.endpoints {
		rules := want.served(e)
		byVLAN := slices.ContainsFunc(rules, func(r flow.Rule) bool { return r.VLAN != 0 })
		for _, s := range e.sockets {
			if byVLAN {
				err = errors.Join(err, s.askForArrival())
			}
			if on := len(rules) > 0; err == nil && on != s.admitting {
				if err = s.admit(on); err == nil {
					changed = append(changed, s)
				}
			}
		}
	}
	if err != nil {
		for _, s := range changed {
			err = errors.Join(err, s.admit(!s.admitting))
		}
		return err
	}
	for _, e := range d.endpoints {
		if rules := want.served(e); len(rules) > 0 {
			e.rules = rules
		}
	}
	for _, q := range d.queues {
		q.Woken() // a drain must not depend on the companion's goroutine having run
	}
	return nil
}

// Retire closes the sockets that no rule in keep needs. Packets that are still
// in them are counted in Drops, and datagrams queued to leave by them are sent.
func (d *Device) Retire(keep []flow.Rule) {
	d.mu.Lock()
	defer d.mu.Unlock()
	want := d.demandOf(keep)
	var unneeded []*endpoint
	for _, e := range d.endpoints {
		if !e.reserved && len(want.served(e)) == 0 {
			unneeded = append(unneeded, e)
		}
	}
	d.remove(unneeded)
}

// remove closes endpoints. A descriptor is closed only once no queue and no
// sender can name it, so its number is safe to use again.
func (d *Device) remove(endpoints []*endpoint) {
	if len(endpoints) == 0 {
		return
	}
	var sockets []*socket
	for _, e := range endpoints {
		sockets = append(sockets, e.sockets...)
	}
	for _, s := range sockets {
		_ = s.admit(false) // the count below ends even if packets keep coming
		s.queue.forget(s)
	}
	for _, s := range sockets {
		d.lost += d.leftovers.discard(s) + s.dropped()
	}
	for _, e := range endpoints {
		delete(d.endpoints, e.binding)
	}
	d.publish()
	for _, sender := range d.senders {
		sender.letGo()
	}
	for _, s := range sockets {
		unix.Close(s.fd)
	}
}

// Reserve binds a free port on addr, which is the zero Addr for both families.
// The next Steer adopts it; if that does not name it, Retire frees it.
func (d *Device) Reserve(addr netip.Addr) (port uint16, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// A port that is free on IPv4 may be taken on IPv6.
	const attempts = 32
	for range attempts {
		if port, err = d.reserve(addr); !errors.Is(err, host.ErrInUse) {
			break
		}
	}
	return port, err
}

func (d *Device) reserve(addr netip.Addr) (port uint16, err error) {
	var opened []*endpoint
	for _, b := range d.bindings(flow.Rule{Addr: addr}) {
		b.port = port
		e, err := (*endpoint)(nil), host.ErrInUse
		if port == 0 || len((*d.ports.Load())[port]) == 0 {
			e, err = d.openEndpoint(b, 0)
		}
		if err != nil {
			d.remove(opened)
			return 0, err
		}
		e.reserved, port, opened = true, e.port, append(opened, e)
	}
	d.publish()
	return port, nil
}
