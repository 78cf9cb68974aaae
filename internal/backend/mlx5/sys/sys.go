// Package sys is the boundary between the mlx5 driver and the kernel. The software NIC
// stands behind the same boundary, so the driver has no test mode.
package sys

import (
	"io/fs"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Kernel makes the system calls that the mlx5 driver needs. Descriptors that
// an Ioctl returns are real ones, to be polled, read and closed directly.
type Kernel interface {
	mem.Mapper
	host.Source
	Open(path string) (fd int, deviceNumber uint64, err error)
	Ioctl(fd int, request uint, arg []byte) error
	Close(fd int) error

	// ReadTimer reads the card's free-running timer, from its mapped registers.
	ReadTimer(registers uintptr) uint64
	// Statistics returns what ethtool -S shows.
	Statistics(netdev string) (map[string]uint64, error)

	// DialRDMA opens a NETLINK_RDMA socket.
	DialRDMA() (host.Netlink, error)
	// Sysfs returns the tree at /sys.
	Sysfs() fs.FS
}
