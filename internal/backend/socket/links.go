package socket

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
)

// A linkTable is the host's interfaces. Plain flows can do without it, so they
// work where netlink is forbidden.
type linkTable struct {
	all   []host.Link
	own   int              // the device's interface, or 0
	vlans map[int32]uint16 // by link, the first tag of its frames
}

func (d *Device) findInterface() error {
	if d.cfg.Interface == "" {
		return nil
	}
	if err := d.followLinks(); err != nil || d.links.Load().own != 0 {
		return err
	}
	_, err := host.LinkByName(d.links.Load().all, d.cfg.Interface)
	return err
}

// followLinks brings d.links up to date, and keeps it so.
func (d *Device) followLinks() (err error) {
	if d.watcher == nil {
		// After a failure the old table stands until the next change.
		if d.watcher, err = (host.Linux{}).WatchLinks(func() { _ = d.readLinks() }); err != nil {
			return err
		}
		d.resources.Push(d.watcher.Close)
	}
	return d.readLinks()
}

func (d *Device) readLinks() error {
	d.linksMu.Lock()
	defer d.linksMu.Unlock()
	links, err := host.Linux{}.Links()
	if err != nil {
		return err
	}
	t := &linkTable{all: links, vlans: map[int32]uint16{}}
	for _, l := range links {
		if l.Name == d.cfg.Interface {
			t.own = l.Index
		}
		if l.VLAN != 0 {
			t.vlans[int32(l.Index)] = backend.NewScope(links, l, false).VLAN
		}
	}
	d.links.Store(t)
	return nil
}

// linkFor returns the interface for a group or a link-local address. It is 0
// where the kernel can choose.
func (d *Device) linkFor(addr netip.Addr, vlan uint16) (int, error) {
	if vlan != 0 || needsZone(addr) {
		if err := d.followLinks(); err != nil {
			return 0, err
		}
	}
	t := d.links.Load()
	for _, l := range t.all {
		holds := slices.ContainsFunc(l.Addrs, func(p netip.Prefix) bool { return p.Addr() == addr })
		if vlan != 0 && l.VLAN == vlan && (t.own == 0 || l.Parent == t.own) || vlan == 0 && t.own == 0 && holds {
			return l.Index, nil
		}
	}
	if t.own != 0 || !needsZone(addr) {
		return t.own, nil
	}
	if addr.IsMulticast() {
		if link := routeOf(addr); link != 0 {
			return link, nil
		}
	}
	return 0, fmt.Errorf("%v is link-local, and no interface has it or a route to it; name an interface", addr)
}

// addresses returns the host's addresses of a family, the device's own first.
func (t *linkTable) addresses(v6 bool) []netip.Addr {
	var own, others []netip.Addr
	for _, l := range t.all {
		for _, p := range l.Addrs {
			switch a := p.Addr(); {
			case a.Is6() != v6 || needsZone(a) || a.IsMulticast():
			case l.Index == t.own:
				own = append(own, a)
			default:
				others = append(others, a)
			}
		}
	}
	return append(own, others...)
}

// routeOf returns the interface that leads to an IPv6 address, or 0.
func routeOf(addr netip.Addr) int {
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return 0
	}
	defer conn.Close()
	routes, err := conn.Route.Get(&rtnetlink.RouteMessage{
		Family: unix.AF_INET6, DstLength: 128, Attributes: rtnetlink.RouteAttributes{Dst: addr.AsSlice()},
	})
	if err != nil || len(routes) == 0 {
		return 0
	}
	return int(routes[0].Attributes.OutIface)
}

// zoneOf returns the interface by which to send between two addresses, or 0.
func (t *linkTable) zoneOf(src, dst netip.Addr) int {
	if !needsZone(src) && !needsZone(dst) {
		return 0
	}
	zone := dst.Zone()
	if zone != "" && zone[0] >= '0' && zone[0] <= '9' {
		if index, err := strconv.Atoi(zone); err == nil {
			return index
		}
	}
	link := t.own
	for i := range t.all {
		l := &t.all[i]
		if l.Name == zone {
			return l.Index
		}
		for _, p := range l.Addrs {
			if p.Addr() == src && (link == 0 || l.Index == t.own) {
				link = l.Index
			}
		}
	}
	return link
}
