package doctor

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/host"
)

// socketBuffer is what the engine asks for, in each direction.
const socketBuffer = 16 << 20

func (x *exam) checkHost() []Check {
	return []Check{x.checkSockets(), x.checkPrivileges(), x.checkModules(), x.checkHugePages(), x.checkBuffers()}
}

// checkSockets concerns every back end, as bypass keeps kernel sockets beside it.
func (x *exam) checkSockets() Check {
	if x.UDP != nil {
		return Check{"sockets", Fail, fmt.Sprintf("making a UDP socket: %v; allow AF_INET in this process's sandbox", x.UDP), ""}
	}
	return Check{"sockets", OK, "UDP sockets work", ""}
}

func (x *exam) checkPrivileges() Check {
	lacks := x.lacks(xdpCapabilities)
	if lacks == "" {
		return Check{"privileges", OK, "enough for every back end", ""}
	}
	c := Check{"privileges", Warn, lacks + ", which afxdp needs; mlx5 and GRE need only CAP_NET_RAW", ""}
	if !x.inUserNamespace { // where no command could grant them
		c.Fix = "setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep " + shellWord(x.Program)
	}
	return c
}

// checkModules goes by what the modules provide, as they may be built in.
func (x *exam) checkModules() Check {
	var ports []host.Link
	for _, l := range x.found.Links {
		if x.found.Provider(l) == discover.MLX5 {
			ports = append(ports, l)
		}
	}
	if len(ports) == 0 {
		return Check{"modules", OK, "none needed, as there is no ConnectX port", ""}
	}
	exists := func(name string) bool { _, err := fs.Stat(x.kernel.Sysfs(), name); return err == nil }
	var missing []string
	hasDevice := func(l host.Link) bool { return exists("class/net/" + l.Name + "/device/infiniband") }
	if !exists("module/mlx5_ib") && !slices.ContainsFunc(ports, hasDevice) {
		missing = append(missing, "mlx5_ib")
	}
	if !exists("class/infiniband_verbs") {
		missing = append(missing, "ib_uverbs")
	}
	if len(missing) > 0 {
		return Check{"modules", Warn, "the mlx5 back end needs " + strings.Join(missing, " and "), "modprobe -a " + strings.Join(missing, " ")}
	}
	return Check{"modules", OK, "mlx5_ib and ib_uverbs are loaded", ""}
}

func (x *exam) checkHugePages() Check {
	const switchFile = "kernel/mm/transparent_hugepage/enabled"
	// The pool is named by its size, since vm.nr_hugepages counts pages of 512 MiB on some arm64 kernels.
	const pool = "kernel/mm/hugepages/hugepages-2048kB/"
	const enough = 8 // for one tile's frames
	free, _ := readNumber(x.kernel.Sysfs(), pool+"free_hugepages")
	switch transparent := readText(x.kernel.Sysfs(), switchFile); {
	case free >= enough:
		return Check{"huge_pages", OK, fmt.Sprintf("%d reserved pages of 2 MiB are free", free), ""}
	case strings.Contains(transparent, "[never]"):
		return Check{"huge_pages", Warn, "transparent ones are off and too few are reserved, so frames get small pages", "echo madvise > /sys/" + switchFile}
	case transparent == "":
		return Check{"huge_pages", Warn, "there are no transparent ones and too few are reserved, so frames get small pages", "echo 64 > /sys/" + pool + "nr_hugepages"}
	}
	return Check{"huge_pages", OK, "transparent ones are on", ""}
}

func (x *exam) checkBuffers() Check {
	if x.can(unix.CAP_NET_ADMIN) {
		return Check{"socket_buffers", OK, "CAP_NET_ADMIN lifts the limits", ""}
	}
	var low, settings []string
	for _, name := range []string{"rmem_max", "wmem_max"} {
		if limit, ok := readNumber(x.Proc, "sys/net/core/"+name); !ok {
			return Check{"socket_buffers", Unknown, "net.core." + name + " cannot be read from here", ""}
		} else if limit < socketBuffer {
			low = append(low, fmt.Sprintf("%s is %s", name, size(limit)))
			settings = append(settings, fmt.Sprintf("net.core.%s=%d", name, socketBuffer))
		}
	}
	if len(low) > 0 {
		detail := fmt.Sprintf("%s, under the %s asked for, so bursts are dropped sooner", strings.Join(low, " and "), size(socketBuffer))
		return Check{"socket_buffers", Warn, detail, "sysctl -w " + strings.Join(settings, " ")}
	}
	return Check{"socket_buffers", OK, "the limits allow " + size(socketBuffer), ""}
}

// checkMemlock takes the bytes that a back end would pin.
func (x *exam) checkMemlock(backend string, need int) Check {
	needs := fmt.Sprintf("%s locks about %s for one tile", backend, size(uint64(need)))
	if x.lockedBytes > 0 {
		needs += ", besides " + size(uint64(x.lockedBytes)) + " for the interfaces before this one"
		need += x.lockedBytes
	}
	switch {
	case x.can(unix.CAP_IPC_LOCK) || x.Memlock == unix.RLIM_INFINITY:
		return Check{"memlock", OK, needs + ", and there is no limit", ""}
	case x.Memlock < uint64(need):
		return Check{"memlock", Warn, needs + ", over the memlock limit of " + size(x.Memlock), "ulimit -l unlimited  # or LimitMEMLOCK=infinity in a unit"}
	}
	return Check{"memlock", OK, needs + ", within the limit of " + size(x.Memlock), ""}
}

func checkLink(l host.Link) Check {
	switch {
	case !l.Up:
		return Check{"link", Warn, "it is down", "ip link set dev " + shellWord(l.Name) + " up"}
	case !l.Carrier:
		return Check{"link", Warn, "it has no carrier; see to the cable and the far end", ""}
	}
	return Check{"link", OK, "it is up", ""}
}
