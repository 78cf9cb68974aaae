package socket

import (
	"fmt"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// steering is what Steer and Reserve have bound and added.
type steering struct{ bound, added, reserved []flow.Rule }

func without(rules, others []flow.Rule) (rest []flow.Rule) {
	skip := map[flow.Rule]bool{}
	for _, r := range others {
		skip[r] = true
	}
	for _, r := range rules {
		if !skip[r] {
			skip[r] = true
			rest = append(rest, r)
		}
	}
	return rest
}

// Steer is Bind, Add and Remove for a caller that has only the whole list of rules.
func (d *Device) Steer(rules []flow.Rule, _ *backend.Scope) error {
	s := &d.steering
	s.reserved = nil
	for _, r := range rules {
		if r.Tunnel == flow.NoTunnel && r.AnyPort && !d.opts.Companion {
			return fmt.Errorf("%v: a socket cannot take every port; name the ports, or use the afxdp or mlx5 back end", r)
		}
	}
	fresh := without(rules, s.bound)
	if err := d.Bind(fresh); err != nil {
		return err
	}
	if err := d.Add(without(rules, s.added)); err != nil {
		d.Release(fresh)
		return err
	}
	gone := without(s.added, rules)
	s.bound = append(s.bound, fresh...)
	s.added = without(rules, nil)
	return d.Remove(gone)
}

// Retire releases the rules that are not in keep.
func (d *Device) Retire(keep []flow.Rule) {
	s := &d.steering
	gone := without(without(s.bound, keep), s.reserved)
	_ = d.Remove(gone) // the sockets are about to close
	d.Release(gone)
	s.bound = without(s.bound, gone)
	s.added = without(s.added, gone)
}

// Reserve binds a free port for the next Steer to adopt.
func (d *Device) Reserve(addr netip.Addr) (port uint16, err error) {
	rule, err := d.BindFree(flow.Rule{Addr: addr})
	if err != nil {
		return 0, err
	}
	d.steering.bound = append(d.steering.bound, rule)
	d.steering.reserved = append(d.steering.reserved, rule)
	return rule.Port, nil
}
