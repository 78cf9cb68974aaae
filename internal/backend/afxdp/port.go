package afxdp

import (
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/millrace-io/millrace/internal/backend/afxdp/xsk"
	"github.com/millrace-io/millrace/internal/host"
)

// A port is the interface that gets the program and the sockets: the one that
// was named, or the one under it if that is a VLAN.
type port struct {
	host.Link
	xsk.Hardware
	underVLAN bool
	// aggregate is set for a bond, a bridge or the like. Native XDP would run
	// on its members, whose packets the kernel keeps from its sockets.
	aggregate bool
}

func findPort(kernel host.Source, name string) (*port, error) {
	links, err := kernel.Links()
	if err != nil {
		return nil, err
	}
	link, err := host.LinkByName(links, name)
	if err != nil {
		return nil, err
	}
	p := &port{Link: link, underVLAN: link.VLAN != 0}
	for p.VLAN != 0 {
		parent, ok := host.LinkByIndex(links, p.Parent)
		if !ok || parent.Index == p.Index {
			return nil, fmt.Errorf("the interface under VLAN %s is in another network namespace; use the socket back end", p.Name)
		}
		p.Link = parent
	}
	if !p.Ethernet {
		return nil, fmt.Errorf("%s is not an Ethernet interface; name one that is, or use the socket back end", p.Name)
	}
	p.Hardware = inspect(p.Name)
	p.aggregate = p.Kind == "bond" || p.Kind == "bridge"
	for _, member := range links {
		if member.Master != p.Index {
			continue
		}
		p.aggregate = true
		// The kernel would log a warning with a stack trace (netif_get_rxqueue).
		if queues := inspect(member.Name).Queues; queues > p.Queues {
			return nil, fmt.Errorf("%s has %d receive queues but its member %s has %d; name the member, or use the socket back end", p.Name, p.Queues, member.Name, queues)
		}
	}
	if p.aggregate && p.underVLAN {
		return nil, fmt.Errorf("XDP sees no VLAN tags on %s, which is under %s; use the socket back end", p.Name, name)
	}
	return p, nil
}

func inspect(name string) xsk.Hardware {
	h := xsk.Inspect(name)
	if h.Queues == 0 {
		entries, _ := os.ReadDir("/sys/class/net/" + name + "/queues")
		h.Queues = max(1, len(slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.Name()[0] != 'r' })))
	}
	return h
}

// virtual reports whether frames can come from a kernel with no card between.
func (p *port) virtual() bool {
	return p.Kind != "" || slices.Contains([]string{"virtio_net", "hv_netvsc", "vif", "vmxnet3"}, p.Driver)
}

// tagWarning says why VLAN tags may be hidden from the program, if they may.
func (p *port) tagWarning() string {
	const effect = "XDP cannot match a VLAN whose tag was stripped, and leaves its frames to the kernel: "
	switch {
	case p.aggregate:
		return effect + p.Name + " strips all tags; name one of its members"
	case p.Kind == "veth":
		return effect + "run `ethtool -K PEER txvlan off` on the other end of " + p.Name
	case p.StripsTags:
		return effect + "run `ethtool -K " + p.Name + " rxvlan off`"
	}
	return ""
}
