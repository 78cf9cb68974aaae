package mem

import (
	"fmt"
	"os"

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
func MapHuge(m Mapper, size int) (*Region, error) {
	if r, err := mapRegion(m, RoundUp(size, hugePage), unix.MAP_HUGETLB|unix.MAP_HUGE_2MB); err == nil {
		r.Pages = HugePages
		return r, nil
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
	return r, nil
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
