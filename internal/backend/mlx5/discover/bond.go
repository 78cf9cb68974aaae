package discover

import (
	"slices"
	"strings"

	"github.com/millrace-io/millrace/internal/host"
)

// isHardwareBond reports whether the driver has merged these ports: they are
// functions of one card, and have one RDMA device between them (mlx5_do_bond).
// The device's name tells nothing, as rdma-core's udev rule changes it.
func (h *Host) isHardwareBond(members []host.Link) bool {
	var devices []string
	for _, member := range members {
		if h.Provider(member) != MLX5 || h.sysfs.slot(member.Name) != h.sysfs.slot(members[0].Name) {
			return false
		}
		if card, ok := h.rdmaPort(member); ok && !slices.Contains(devices, card.Port.Device) {
			devices = append(devices, card.Port.Device)
		}
	}
	return len(members) > 1 && len(devices) == 1
}

func (h *Host) inHardwareBond(member host.Link) bool {
	master, ok := host.LinkByIndex(h.Links, member.Master)
	return ok && h.isHardwareBond(h.Physical(master))
}

// slot returns the PCI address of a netdev's card, without the function.
func (s sysfs) slot(netdev string) string {
	_, rest, _ := strings.Cut(s.text("class/net", netdev, "device/uevent"), "PCI_SLOT_NAME=")
	slot, _, _ := strings.Cut(rest, ".")
	return slot
}
