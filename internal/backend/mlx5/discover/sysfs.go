package discover

import (
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
)

// sysfs reads the tree at /sys. What is missing reads as empty or zero.
type sysfs struct{ fs.FS }

func (s sysfs) text(elem ...string) string {
	b, _ := fs.ReadFile(s, path.Join(elem...))
	return strings.TrimSpace(string(b))
}

func (s sysfs) number(elem ...string) uint64 {
	n, _ := strconv.ParseUint(s.text(elem...), 0, 64)
	return n
}

func (s sysfs) names(elem ...string) (names []string) {
	entries, _ := fs.ReadDir(s, path.Join(elem...))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func (s sysfs) provider(netdev string) *Provider {
	return providerByPCI(s.number("class/net", netdev, "device/vendor"), s.number("class/net", netdev, "device/device"))
}

// port finds the RDMA port that shares a netdev's PCI function. It does not go
// by GIDs, because a card with RoCE off has none.
func (s sysfs) port(netdev string) (p rdmanl.Port, ok bool) {
	devices := s.names("class/net", netdev, "device/infiniband")
	if len(devices) == 0 {
		return p, false
	}
	p = rdmanl.Port{Device: devices[0], Number: 1}
	if len(s.names("class/infiniband", p.Device, "ports")) > 1 {
		p.Number += uint32(s.number("class/net", netdev, "dev_port"))
	}
	return p, true
}

func (s sysfs) node(device string) (n rdmanl.Node, ok bool) {
	const class = "class/infiniband_verbs"
	for _, name := range s.names(class) {
		if s.text(class, name, "ibdev") != device {
			continue
		}
		majorText, minorText, _ := strings.Cut(s.text(class, name, "dev"), ":")
		major, _ := strconv.ParseUint(majorText, 10, 32)
		minor, _ := strconv.ParseUint(minorText, 10, 32)
		return rdmanl.Node{Name: name, ABI: s.number(class, name, "abi_version"), DeviceNumber: unix.Mkdev(uint32(major), uint32(minor))}, true
	}
	return n, false
}

// Locality returns the NUMA node (-1 if unknown) and the list of nearby CPUs of
// the device behind a netdev.
func Locality(root fs.FS, netdev string) (node int, cpuList string) {
	s := sysfs{root}
	node, err := strconv.Atoi(s.text("class/net", netdev, "device/numa_node"))
	if err != nil {
		node = -1
	}
	return node, s.text("class/net", netdev, "device/local_cpulist")
}

// isVirtual goes by the PCI ID, as a guest does not see the physical function.
func (s sysfs) isVirtual(netdev string) bool {
	virtualFunctions := []uint64{0x1012, 0x1014, 0x1016, 0x1018, 0x101a, 0x101c, 0x101e, 0xa2d3}
	return slices.Contains(virtualFunctions, s.number("class/net", netdev, "device/device"))
}

// nodeToBind returns -1 on a host with one NUMA node, where there is no choice.
func (s sysfs) nodeToBind(netdev string) int {
	if !strings.ContainsAny(s.text("devices/system/node/online"), ",-") {
		return -1
	}
	node, _ := Locality(s, netdev)
	return node
}
