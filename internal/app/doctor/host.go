package doctor

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/afxdp/xsk"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// A Host is everything that Examine looks at.
type Host struct {
	Kernel  sys.Kernel
	Proc    fs.FS  // the tree at /proc
	Program string // the path to name in a setcap command
	Memlock uint64 // in bytes

	// UDP and XDP say why the process cannot make such sockets, or BPF maps for XDP.
	UDP, XDP error
	Netdev   func(host.Link) Netdev
}

// A Netdev is what the kernel tells of an interface beyond its host.Link.
type Netdev struct {
	xsk.Hardware
	Counters map[string]uint64
	GRO      bool

	HasProgram, IsGeneric bool
	ProgramID             uint32

	// XDPFeatures is known from Linux 6.3.
	XDPFeatures      uint64
	KnowsXDPFeatures bool
}

// ThisHost returns the running system, as this process sees it.
func ThisHost() (*Host, error) {
	var memlock unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &memlock); err != nil {
		return nil, fmt.Errorf("reading the memlock limit: %w", err)
	}
	netdevs, err := listNetdevs()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	program, err := os.Executable()
	if err != nil {
		program = os.Args[0]
	}
	features, err := listXDPFeatures()
	if err != nil && !rtnl.Unavailable(err) { // as it is before Linux 6.3
		return nil, fmt.Errorf("listing the drivers' XDP features: %w", err)
	}
	return &Host{
		Kernel: sys.Linux{}, Proc: os.DirFS("/proc"), Program: program, Memlock: memlock.Cur,
		UDP: trySocket(unix.AF_INET, unix.SOCK_DGRAM), XDP: tryXDP(),
		Netdev: func(l host.Link) Netdev {
			n := netdevs[l.Index]
			n.Hardware = xsk.Inspect(l.Name)
			n.GRO = host.Linux{}.Coalesces(l.Name)
			n.XDPFeatures, n.KnowsXDPFeatures = features[l.Index]
			return n
		},
	}, nil
}

func trySocket(family, kind int) error {
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return unix.Close(fd)
}

// tryXDP finds what capabilities do not show: a sandbox, or a kernel built without it.
func tryXDP() error {
	if err := trySocket(unix.AF_XDP, unix.SOCK_RAW); err != nil {
		return fmt.Errorf("making an AF_XDP socket: %w", err)
	}
	m, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return fmt.Errorf("making a BPF map: %w", err)
	}
	return m.Close()
}
