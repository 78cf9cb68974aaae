// Package filter is the XDP program that hands the flows' packets to AF_XDP
// sockets and passes all others to the kernel.
//
// The program never changes. Rules are entries of a longest-prefix trie, which
// it searches once for each shape of rule in use: at most 20 times, however many
// flows there are. An array by port settles the commonest datagrams before that.
package filter

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/undo"
)

// maxEntries has room for each flow's two entries, before and after a change,
// and as many again for local addresses.
const maxEntries = 8 * classify.MaxFlows

// MaxQueues is the most receive queues that an interface can be created with
// (rtnl_create_link). The map of sockets cannot grow, so it has room for all.
const MaxQueues = 4096

// Config describes the sockets that a program serves.
type Config struct {
	// MaxFrame is the longest frame that they can receive.
	MaxFrame int
	// MultiBuffer says that they accept frames in several buffers.
	MultiBuffer bool
	// PassUnfinished leaves datagrams with unfinished checksums to the kernel.
	// Any of them may be a batch that has yet to be segmented, and nothing that
	// an XDP program can see tells it from a single datagram.
	PassUnfinished bool
}

// A Filter is a loaded program and its maps. It starts with no rules.
type Filter struct {
	table
	steering       *backend.Steering[entry]
	cfg            Config
	program        *ebpf.Program
	sockets, array *ebpf.Map
	undo           undo.Stack
}

// Load makes a filter. After an error nothing is left behind.
func Load(cfg Config) (*Filter, error) {
	f := &Filter{cfg: cfg, table: table{roles: map[key]hostRole{}, words: map[*uint32]map[uint32]bool{}}}
	f.steering = backend.NewSteering(&f.table)
	for _, step := range []func() error{f.makeMaps, f.loadProgram} {
		if err := step(); err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	return f, nil
}

func (f *Filter) makeMaps() (err error) {
	for m, spec := range map[**ebpf.Map]*ebpf.MapSpec{
		&f.sockets: {Name: "millrace_xsks", Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: MaxQueues},
		&f.trie:    {Name: "millrace_rules", Type: ebpf.LPMTrie, KeySize: keySize, ValueSize: 4, MaxEntries: maxEntries, Flags: unix.BPF_F_NO_PREALLOC},
		&f.array:   {Name: "millrace_quick", Type: ebpf.Array, KeySize: 4, ValueSize: settingsSize, MaxEntries: 1, Flags: unix.BPF_F_MMAPABLE},
	} {
		if *m, err = ebpf.NewMap(spec); err != nil {
			return fmt.Errorf("making a BPF map: %w", bare(err))
		}
		f.undo.Push((*m).Close)
	}
	mapping, err := unix.Mmap(f.array.FD(), 0, settingsSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("mapping a BPF array: %w", err)
	}
	f.undo.Push(func() error { return unix.Munmap(mapping) })
	f.settings = mem.At[settings](mem.Addr(mapping))
	return nil
}

// bare drops the library's advice about EPERM, which is for kernels before 5.11.
func bare(err error) error {
	if errors.Is(err, unix.EPERM) {
		return unix.EPERM
	}
	return err
}

func (f *Filter) loadProgram() (err error) {
	spec := &ebpf.ProgramSpec{Name: "millrace", Type: ebpf.XDP, AttachType: ebpf.AttachXDP, License: "Apache-2.0"}
	if f.cfg.MultiBuffer {
		spec.Flags = unix.BPF_F_XDP_HAS_FRAGS
	}
	// Without CAP_PERFMON, Linux 6.1 finds the program with the quick path too
	// complex. A log of that attempt would take the verifier many more.
	for quick := !f.cfg.PassUnfinished; ; quick = false {
		spec.Instructions = f.assemble(quick)
		if f.program, err = ebpf.NewProgramWithOptions(spec, ebpf.ProgramOptions{LogDisabled: quick}); err == nil {
			f.undo.Push(f.program.Close)
			return nil
		}
		if !quick {
			return fmt.Errorf("loading the XDP program, which needs Linux 5.18 or later: %w", bare(err))
		}
	}
}

// Attach puts the program on an interface until Close or the end of the
// process. The kernel refuses to replace another program with it.
func (f *Filter) Attach(ifindex int, generic bool) error {
	options := link.XDPOptions{Program: f.program, Interface: ifindex, Flags: link.XDPDriverMode}
	if generic {
		options.Flags = link.XDPGenericMode
	}
	attached, err := link.AttachXDP(options)
	if err != nil {
		return err
	}
	f.undo.Push(func() error {
		// Closing alone would not do while a forked child has the descriptor.
		return errors.Join(attached.Detach(), attached.Close())
	})
	return nil
}

// SetSocket names the socket of a receive queue.
func (f *Filter) SetSocket(queue, fd int) error { return f.sockets.Put(uint32(queue), uint32(fd)) }

// Close detaches and releases the program. It can be repeated.
func (f *Filter) Close() error { return f.undo.Run() }
