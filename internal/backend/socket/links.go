package socket

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const noRouteAdvice = "name an interface, or add a route for the group"

var errNoZone = errors.New("link-local, and no interface has it; name an interface")

// A linkTable is one of the monitor's readings, indexed for what tiles ask of it.
type linkTable struct {
	all        []host.Link
	byName     map[string]int
	own        []int // by Options.Interfaces; 0 for one that has gone
	arrivals   map[int32]arrivalLink
	broadcasts map[netip.Addr]bool
	// shared has each link's networks that another link is on too.
	shared map[int][]netip.Prefix
}

// An arrivalLink is what a packet's link says about how to classify it.
type arrivalLink struct {
	vlan  uint16       // the first tag of its frames
	flags packet.Flags // the port, if it is or is above one
	rules *atomic.Pointer[classify.Table]
}

func (a arrivalLink) rulesOr(others *classify.Table) *classify.Table {
	if a.rules == nil {
		return others
	}
	return a.rules.Load()
}

func newLinkTable(links []host.Link, opts *Options) *linkTable {
	t := &linkTable{all: links, byName: map[string]int{}, arrivals: map[int32]arrivalLink{}, broadcasts: map[netip.Addr]bool{}}
	byIndex := map[int]host.Link{}
	above := map[int][]int{} // the VLANs and the master
	for _, l := range links {
		t.byName[l.Name] = l.Index
		byIndex[l.Index] = l
		if l.Parent != 0 {
			above[l.Parent] = append(above[l.Parent], l.Index)
		}
		if l.Master != 0 {
			above[l.Index] = append(above[l.Index], l.Master)
		}
		for _, p := range l.Addrs {
			if p.Addr().Is4() && p.Bits() < 31 { // smaller networks have none (RFC 3021)
				t.broadcasts[lastAddress(p)] = true
			}
		}
	}
	for _, l := range links {
		// The lowest VLAN's tag comes first in the frame.
		for under, depth := l, 0; under.VLAN != 0 && depth < len(links); depth++ {
			t.arrivals[int32(l.Index)] = arrivalLink{vlan: under.VLAN}
			under = byIndex[under.Parent]
		}
	}
	for _, name := range opts.Interfaces {
		t.own = append(t.own, t.byName[name])
	}
	t.assignRules(opts, above)
	t.shared = sharedNetworks(links)
	return t
}

func sharedNetworks(links []host.Link) map[int][]netip.Prefix {
	holders := map[netip.Prefix][]int{}
	for _, l := range links {
		for _, p := range l.Addrs {
			if on := holders[p.Masked()]; !needsZone(p.Addr()) && !slices.Contains(on, l.Index) {
				holders[p.Masked()] = append(on, l.Index)
			}
		}
	}
	shared := map[int][]netip.Prefix{}
	for network, on := range holders {
		for _, link := range on {
			if len(on) > 1 {
				shared[link] = append(shared[link], network)
			}
		}
	}
	return shared
}

// needsLink reports whether a datagram can leave by a link, and routes alone might
// choose another. Any other datagram goes by the routes, which may be asymmetric.
func (t *linkTable) needsLink(link int, src, dst netip.Addr) bool {
	if needsZone(src) || needsZone(dst) || dst.IsMulticast() {
		return dst.Zone() == ""
	}
	if !slices.ContainsFunc(t.shared[link], func(p netip.Prefix) bool { return p.Contains(dst) }) {
		return false
	}
	return !slices.ContainsFunc(t.all, func(l host.Link) bool { return holds(&l, dst) })
}

func lastAddress(p netip.Prefix) netip.Addr {
	b := p.Addr().As4()
	be.PutUint32(b[:], be.Uint32(b[:])|^uint32(0)>>p.Bits())
	return netip.AddrFrom4(b)
}

// assignRules gives each link the port and the table of the nearest interface at or below it,
// and of the first if several are as near.
func (t *linkTable) assignRules(opts *Options, above map[int][]int) {
	var queue []int
	assign := func(link int, port arrivalLink) {
		a := t.arrivals[int32(link)]
		if link != 0 && a.flags == 0 {
			a.rules, a.flags = port.rules, port.flags
			t.arrivals[int32(link)] = a
			queue = append(queue, link)
		}
	}
	for i, name := range opts.Interfaces {
		assign(t.own[i], arrivalLink{rules: opts.Rules[name], flags: packet.Flags(0).WithPort(i)})
	}
	for i := 0; i < len(queue); i++ {
		for _, link := range above[queue[i]] {
			assign(link, t.arrivals[int32(queue[i])])
		}
	}
}

func (t *linkTable) has(index int) bool {
	_, found := host.LinkByIndex(t.all, index)
	return found
}

func holds(l *host.Link, addr netip.Addr) bool {
	for _, p := range l.Addrs {
		if p.Addr() == addr {
			return true
		}
	}
	return false
}

// resolve returns the link for a group or a link-local address. It is 0 where
// the kernel must choose.
func (t *linkTable) resolve(a attachment, addr netip.Addr) (int, error) {
	named := t.byName[a.name]
	if a.name != "" && named == 0 {
		return 0, fmt.Errorf("receiving for %v on %s: %w", addr, a.name, host.ErrNoLink)
	}
	for i := range t.all {
		l := &t.all[i]
		if a.vlan != 0 && l.VLAN == a.vlan && (named == 0 || l.Parent == named) {
			return l.Index, nil
		}
		if a == (attachment{}) && (holds(l, addr) || slices.Contains(l.Tentative, addr)) {
			return l.Index, nil
		}
	}
	if named != 0 {
		return named, nil
	}
	if !addr.IsMulticast() {
		return 0, fmt.Errorf("%v is %w", addr, errNoZone)
	}
	link, err := host.LinkTo(addr)
	switch {
	case err == nil:
		return link, nil
	case errors.Is(err, host.ErrNoRoute) || needsZone(addr):
		return 0, fmt.Errorf("joining %v: %w; %s", addr, err, noRouteAdvice)
	}
	return 0, nil // netlink is forbidden, which the monitor reports
}

// addresses returns the host's addresses of a family, the device's own first.
func (t *linkTable) addresses(v6 bool) []netip.Addr {
	var own, others []netip.Addr
	for _, l := range t.all {
		for _, p := range l.Addrs {
			switch a := p.Addr(); {
			case a.Is6() != v6 || needsZone(a) || a.IsMulticast():
			case slices.Contains(t.own, l.Index):
				own = append(own, a)
			default:
				others = append(others, a)
			}
		}
	}
	return append(own, others...)
}

// sendLink returns the interface by which to send between two addresses, or 0
// to leave that to the routing table.
func (t *linkTable) sendLink(src, dst netip.Addr) (link int) {
	zoned := needsZone(src) || needsZone(dst)
	if !zoned && !dst.IsMulticast() {
		return 0
	}
	if len(t.own) > 0 {
		link = t.own[0]
	}
	if !zoned {
		return link
	}
	zone := dst.Zone()
	if zone != "" && zone[0] >= '0' && zone[0] <= '9' {
		if index, err := strconv.Atoi(zone); err == nil {
			return index
		}
	}
	if index := t.byName[zone]; index != 0 {
		return index
	}
	holder := 0
	for i := range t.all {
		l := &t.all[i]
		usable := link == 0 || slices.Contains(t.own, l.Index)
		if usable && holds(l, src) && (holder == 0 || l.Index == link) {
			holder = l.Index
		}
	}
	if holder != 0 {
		return holder
	}
	return link
}
