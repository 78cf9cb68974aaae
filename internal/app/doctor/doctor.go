// Package doctor examines a host, and predicts how an engine with the default
// settings would run on it. It attaches nothing and loads no module.
package doctor

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host"
)

// A Report is what Examine found. Its JSON form is described in docs/doctor.md.
type Report struct {
	Kernel     string      `json:"kernel"`
	Checks     []Check     `json:"checks"`
	Interfaces []Interface `json:"interfaces"`
}

// A Status is the verdict of a check.
type Status string

// The verdicts.
const (
	OK      Status = "ok"
	Warn    Status = "warn" // it costs speed, or rules out some back end
	Fail    Status = "fail" // it rules out every back end
	Unknown Status = "unknown"
)

// A Check is one finding. Fix is a shell command.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// An Interface is a network interface, and the back end that it would get.
type Interface struct {
	Name     string `json:"name"`
	Kind     string `json:"kind,omitempty"`
	Driver   string `json:"driver,omitempty"`
	Provider string `json:"provider,omitempty"`
	MTU      int    `json:"mtu"`
	Queues   int    `json:"queues"`
	NUMANode int    `json:"numa_node"`
	NearCPUs string `json:"near_cpus,omitempty"`

	// Backend is "none" if a check has failed.
	Backend string `json:"backend"`
	// XDPMode is the best that the driver offers, if the kernel tells.
	XDPMode string `json:"xdp_mode,omitempty"`
	// WhyNot has the obstacle to each faster back end.
	WhyNot map[string]string `json:"why_not"`

	Counters map[string]uint64 `json:"counters,omitempty"`
	Card     *Card             `json:"card,omitempty"`
	Checks   []Check           `json:"checks"`

	lockedBytes int // what the back end would pin
}

// An exam is the state of one call of Examine.
type exam struct {
	*Host
	kernel sys.Kernel
	found  *discover.Host
	process
	lockedBytes int // by the named interfaces so far, which share one limit
}

// Examine reports on the named interfaces, as the ports of one engine. With no
// name it reports on every interface, each by itself. It ignores an empty name.
func Examine(h *Host, names ...string) (*Report, error) {
	x := &exam{Host: h, kernel: gentleKernel{h.Kernel}, process: readProcess(h.Proc)}
	var err error
	if x.found, err = discover.Scan(x.kernel); err != nil {
		return nil, err
	}
	r := &Report{Kernel: x.release, Checks: x.checkHost(), Interfaces: []Interface{}}
	for n, name := range names {
		if name == "" || slices.Contains(names[:n], name) {
			continue
		}
		link, err := host.LinkByName(x.found.Links, name)
		if err != nil {
			return nil, err
		}
		port := x.examine(link)
		x.lockedBytes += port.lockedBytes
		r.Interfaces = append(r.Interfaces, port)
	}
	if len(r.Interfaces) == 0 {
		for _, link := range x.found.Links {
			r.Interfaces = append(r.Interfaces, x.examine(link))
		}
	}
	return r, nil
}

// Err returns the finding that rules out every back end, if there is one.
func (r *Report) Err() error {
	if i := slices.IndexFunc(r.Checks, func(c Check) bool { return c.Status == Fail }); i >= 0 {
		return errors.New("no back end can run: " + r.Checks[i].Detail)
	}
	return nil
}

// A gentleKernel leaves RDMA netlink alone until ib_uverbs is loaded, since
// dialling it loads ib_core, and asking it for a node loads ib_uverbs.
type gentleKernel struct{ sys.Kernel }

func (k gentleKernel) DialRDMA() (host.Netlink, error) {
	if _, err := fs.Stat(k.Sysfs(), "class/infiniband_verbs"); err != nil {
		return nil, err
	}
	return k.Kernel.DialRDMA()
}
