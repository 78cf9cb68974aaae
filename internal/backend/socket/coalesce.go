package socket

import (
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

// warnOfCoalescing is for rules that take a whole GRE tunnel. GRO merges the TCP
// segments in it before a raw socket sees them, and nothing counts that. A bypass
// device takes its packets before GRO.
func (d *Device) warnOfCoalescing(rules []flow.Rule) {
	wholeGRE := func(r flow.Rule) bool { return r.Tunnel == flow.GRE && r.Everything }
	if !d.opts.Spread || !slices.ContainsFunc(rules, wholeGRE) {
		return
	}
	t := d.links.Load()
	for _, l := range t.all {
		if !l.Loopback && t.carriesOwn(l, 0) && (host.Linux{}).Coalesces(l.Name) {
			d.warn("GRO on %s merges the TCP segments inside GRE, so fewer and larger packets arrive than were sent; run `ethtool -K %[1]s gro off`", l.Name)
		}
	}
}

// carriesOwn reports whether a link is one of the device's or lies under one, as
// a VLAN's parent and a bond's member do. With none named, every link counts.
func (t *linkTable) carriesOwn(l host.Link, depth int) bool {
	if len(t.own) == 0 || slices.Contains(t.own, l.Index) {
		return true
	}
	const maxDepth = 8 // MAX_NEST_DEV
	return depth < maxDepth && slices.ContainsFunc(t.all, func(upper host.Link) bool {
		isAbove := upper.Index == l.Master || upper.VLAN != 0 && upper.Parent == l.Index
		return isAbove && t.carriesOwn(upper, depth+1)
	})
}
