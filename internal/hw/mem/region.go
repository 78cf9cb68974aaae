//go:build linux

package mem

import (
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePage = 2 << 20

// A Mapper makes and removes mappings. An fd of -1 asks for anonymous memory.
type Mapper interface {
	Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error)
	Munmap(b []byte) error
}

// System is the [Mapper] of the running kernel.
type System struct{}

func (System) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	return unix.Mmap(fd, offset, length, prot, flags)
}

func (System) Munmap(b []byte) error { return unix.Munmap(b) }

// Pages says what backs a region.
type Pages string

// The kinds of page. Transparent huge pages are asked for, never promised.
const (
	SmallPages       Pages = "small"
	TransparentPages Pages = "transparent-huge"
	HugePages        Pages = "huge"
)

// A Region is zeroed, page-aligned, anonymous memory.
type Region struct {
	Bytes []byte
	Pages Pages
	// Unbound says why MapHugeNear could not choose the node.
	Unbound error

	mapping []byte
	mapper  Mapper
}

// Map returns a region of small pages, which use no memory until touched.
func Map(m Mapper, size int) (*Region, error) {
	r, err := mapRegion(m, RoundUp(size, os.Getpagesize()), 0)
	if err == nil {
		_ = unix.Madvise(r.mapping, unix.MADV_NOHUGEPAGE) // fails only where there are none
	}
	return r, err
}

// MapHuge returns a region of reserved huge pages if there are enough, or else
// of transparent ones where the kernel will give them.
func MapHuge(m Mapper, size int) (*Region, error) { return MapHugeNear(m, size, -1) }

// MapHugeNear is MapHuge with the pages taken from a NUMA node, as by Bind.
func MapHugeNear(m Mapper, size, node int) (*Region, error) {
	if r, err := mapRegion(m, RoundUp(size, hugePage), unix.MAP_HUGETLB|unix.MAP_HUGE_2MB); err == nil {
		r.Pages = HugePages
		r.Unbound = r.Bind(node)
		if r.populate() {
			return r, nil
		}
		if err := r.Close(); err != nil {
			return nil, err
		}
	}
	size = RoundUp(size, os.Getpagesize())
	r, err := mapRegion(m, size+hugePage, 0)
	if err != nil {
		return nil, err
	}
	r.Bytes = r.mapping[-Addr(r.mapping)%hugePage:][:size]
	if unix.Madvise(r.Bytes, unix.MADV_HUGEPAGE) == nil {
		r.Pages = TransparentPages
	}
	r.Unbound = r.Bind(node)
	return r, nil
}

// populate reports whether the huge pages are really there. A cgroup's limit
// applies only at the first touch, which would be a SIGBUS if we made it. Made
// by a system call it is an error, and any call that writes will do.
func (r *Region) populate() bool {
	for at := 0; at < len(r.Bytes); at += hugePage {
		first := At[unix.Rlimit](Addr(r.Bytes[at:]))
		if unix.Getrlimit(unix.RLIMIT_CORE, first) != nil {
			return false
		}
		*first = unix.Rlimit{}
	}
	return true
}

// Bind has the pages that are not yet touched come from a NUMA node, while that
// has any free. It does nothing for a node of -1.
func (r *Region) Bind(node int) error {
	if node < 0 {
		return nil
	}
	const preferred = 1 // MPOL_PREFERRED
	nodes := make([]uint64, node/64+1)
	nodes[node/64] = 1 << (node % 64)
	// The kernel reads one bit fewer than it is told.
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, Addr(r.mapping), uintptr(len(r.mapping)), preferred,
		uintptr(unsafe.Pointer(&nodes[0])), uintptr(64*len(nodes)+1), 0)
	if errno != 0 {
		return fmt.Errorf("binding memory to node %d: %w; in a container, grant CAP_SYS_NICE and that node's memory", node, errno)
	}
	return nil
}

func mapRegion(m Mapper, size, flags int) (*Region, error) {
	b, err := m.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d KiB: %w; use fewer tiles or a smaller ring", size>>10, err)
	}
	// After a fork, copy-on-write could part us from pages that a card writes.
	// Current kernels prevent that themselves, so a refusal does no harm.
	_ = unix.Madvise(b, unix.MADV_DONTFORK)
	return &Region{Bytes: b, Pages: SmallPages, mapping: b, mapper: m}, nil
}

// Close unmaps the region.
func (r *Region) Close() error { return r.mapper.Munmap(r.mapping) }
