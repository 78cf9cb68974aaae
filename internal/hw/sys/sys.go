// Package sys is the boundary between millrace and the kernel. The software NIC
// stands behind the same boundary, so the driver has no test mode.
package sys

import (
	"io"
	"io/fs"
	"net/netip"
	"sync"

	"github.com/mdlayher/netlink"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Kernel makes the system calls that the mlx5 driver needs. Descriptors that
// an Ioctl returns are real ones, to be polled, read and closed directly.
type Kernel interface {
	mem.Mapper
	Open(path string) (fd int, deviceNumber uint64, err error)
	Ioctl(fd int, request uint, arg []byte) error
	Close(fd int) error

	// DialRDMA opens a NETLINK_RDMA socket.
	DialRDMA() (Netlink, error)
	// Sysfs returns the tree at /sys.
	Sysfs() fs.FS

	// Links lists the network interfaces.
	Links() ([]Link, error)
	// WatchLinks calls changed, on a goroutine of its own, after each change
	// to what Links returns. Close waits for the call in progress.
	WatchLinks(changed func()) (io.Closer, error)
}

// Netlink is a netlink socket.
type Netlink interface {
	Execute(request netlink.Message) ([]netlink.Message, error)
	Close() error
}

// A Link is a network interface.
type Link struct {
	Index    int
	Name     string
	Kind     string // "vlan", "bond", "veth"; empty for hardware
	MAC      [6]byte
	MTU      int
	Up       bool
	Carrier  bool
	Ethernet bool
	Loopback bool
	Parent   int // the link under a VLAN
	Master   int // the bond, bridge or Hyper-V interface above
	VLAN     uint16
	Addrs    []netip.Prefix
}

var simulated sync.Map // interface name to Kernel

// Simulate makes k the kernel for an interface name, until undo is called. The
// name should hold a slash, as that of no real interface can.
func Simulate(name string, k Kernel) (undo func()) {
	simulated.Store(name, k)
	return func() { simulated.Delete(name) }
}

// For returns the kernel that serves an interface.
func For(name string) (k Kernel, isSimulated bool) {
	if k, ok := simulated.Load(name); ok {
		return k.(Kernel), true
	}
	return Linux{}, false
}
