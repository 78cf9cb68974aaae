// Package discover finds the card behind a network interface.
package discover

import (
	"fmt"
	"slices"

	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/host"
)

// A Card is a port that the mlx5 driver can open.
type Card struct {
	Port rdmanl.Port
	Node rdmanl.Node
	// ByNetlink is false if only sysfs knows the port, which then has no DeviceIndex.
	ByNetlink bool
	// Physical is the port's own interface, under any VLAN, bond or Hyper-V one.
	Physical host.Link
	// Ports holds Physical, and the other members of a hardware bond.
	Ports []host.Link
	// NUMANode is where the card's memory should be, or -1 for anywhere.
	NUMANode int
	// Virtual is set for an SR-IOV virtual function.
	Virtual bool
}

// A Host is a snapshot of a host's interfaces and RDMA ports.
type Host struct {
	Links []host.Link

	sysfs sysfs
	ports []rdmanl.Port
	nodes map[string]rdmanl.Node
}

// Scan takes a snapshot. Where RDMA netlink does not answer, Find uses sysfs.
func Scan(k sys.Kernel) (*Host, error) {
	links, err := k.Links()
	if err != nil {
		return nil, err
	}
	h := &Host{Links: links, sysfs: sysfs{k.Sysfs()}, nodes: map[string]rdmanl.Node{}}
	if conn, err := rdmanl.Dial(k); err == nil {
		defer conn.Close()
		h.ports, _ = conn.Ports()
		for _, p := range h.ports {
			if node, err := conn.Node(p); err == nil {
				h.nodes[p.Device] = node
			}
		}
	}
	return h, nil
}

// Find returns the mlx5 card behind an interface, or why there is none to use.
func (h *Host) Find(name string) (*Card, error) {
	link, err := host.LinkByName(h.Links, name)
	if err != nil {
		return nil, err
	}
	members := h.Physical(link)
	var cards []*Card
	var errs []error
	for _, member := range members {
		if card, err := h.cardOf(member); err == nil {
			cards = append(cards, card)
		} else {
			errs = append(errs, err)
		}
	}
	switch {
	case len(members) == 0:
		return nil, fmt.Errorf("%s has no port under it", name)
	case len(cards) == 0:
		return nil, errs[0]
	case len(members) > 1 && !h.isHardwareBond(members):
		return nil, fmt.Errorf("%s bonds ports that are not one mlx5 device; bond all the ports of one card and no others, "+
			"in active-backup or a hashing mode, or run one engine on each member", name)
	}
	card := cards[0]
	card.Ports = members
	card.NUMANode = h.sysfs.nodeToBind(card.Physical.Name)
	card.Virtual = h.sysfs.isVirtual(card.Physical.Name)
	return card, nil
}

// Physical walks down from a VLAN, bond or Hyper-V interface to its ports.
func (h *Host) Physical(link host.Link) []host.Link {
	// A parent in another namespace can have any index here, so there can be loops.
	for range h.Links {
		if parent, ok := host.LinkByIndex(h.Links, link.Parent); ok {
			link = parent
		}
	}
	var ports []host.Link
	for _, l := range h.Links {
		// Hyper-V's interface has no kind, and is the master of its virtual function.
		if l.Master == link.Index && (link.Kind == "bond" || link.Kind == "") {
			ports = append(ports, l)
		}
	}
	if len(ports) == 0 && link.Kind != "bond" {
		return []host.Link{link}
	}
	return ports
}

// Provider returns the known provider behind a port's own interface, or nil.
func (h *Host) Provider(link host.Link) *Provider {
	if card, ok := h.rdmaPort(link); ok {
		if p := providerByDriver(card.Node.Driver); p != nil {
			return p
		}
	}
	return h.sysfs.provider(link.Name)
}

func (h *Host) rdmaPort(link host.Link) (card *Card, ok bool) {
	card = &Card{Physical: link, ByNetlink: true}
	// Software devices, such as rxe, name an interface too.
	isOwn := func(p rdmanl.Port) bool {
		driver := h.nodes[p.Device].Driver
		return p.Netdev == link.Index && (driver == 0 || providerByDriver(driver) != nil)
	}
	if i := slices.IndexFunc(h.ports, isOwn); i >= 0 {
		card.Port = h.ports[i]
	} else if card.Port, ok = h.sysfs.port(link.Name); !ok {
		return nil, false
	} else if i = slices.IndexFunc(h.ports, func(p rdmanl.Port) bool { return p.Device == card.Port.Device }); i >= 0 {
		card.Port.DeviceIndex = h.ports[i].DeviceIndex
	} else {
		card.ByNetlink = false
	}
	if card.Node, ok = h.nodes[card.Port.Device]; !ok {
		card.Node, _ = h.sysfs.node(card.Port.Device)
	}
	return card, true
}

func (h *Host) cardOf(link host.Link) (*Card, error) {
	provider := h.Provider(link)
	card, found := h.rdmaPort(link)
	coreABI := h.sysfs.number("class/infiniband_verbs/abi_version")
	switch {
	case provider == nil && len(h.ports) == 0 && len(h.sysfs.names("class/infiniband")) == 0:
		return nil, fmt.Errorf("%s is not a ConnectX port, and the host has no RDMA device (with such a card: modprobe mlx5_ib)", link.Name)
	case provider == nil:
		return nil, fmt.Errorf("%s is not a ConnectX port", link.Name)
	case provider.Unusable != "":
		return nil, fmt.Errorf("%s is a port of %s: %s", link.Name, provider.Name, provider.Unusable)
	case !found && h.inHardwareBond(link):
		return nil, fmt.Errorf("%s has no RDMA device of its own, as is usual for the member of a hardware bond: name the bond instead", link.Name)
	case !found:
		return nil, fmt.Errorf("%s is a ConnectX port with no RDMA device: run modprobe mlx5_ib, "+
			"and see that devlink's enable_rdma parameter is true", link.Name)
	case card.Node.Name == "":
		return nil, fmt.Errorf("%s has no uverbs node: run modprobe ib_uverbs", card.Port.Device)
	case coreABI != 0 && coreABI != uverbs.ABIVersion:
		return nil, fmt.Errorf("the kernel speaks uverbs ABI %d and millrace speaks %d: upgrade millrace", coreABI, uverbs.ABIVersion)
	case card.Node.ABI < provider.minABI || card.Node.ABI > provider.maxABI:
		return nil, fmt.Errorf("%s speaks provider ABI %d and millrace speaks %d to %d: use the kernel's own mlx5_ib, or upgrade millrace",
			card.Port.Device, card.Node.ABI, provider.minABI, provider.maxABI)
	}
	return card, nil
}
