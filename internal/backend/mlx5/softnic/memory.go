package softnic

import (
	"math"
	"math/bits"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

var pageSize = os.Getpagesize()

// MLX5_IB_MMAP_CORE_CLOCK and MLX5_IB_MMAP_CLOCK_INFO, in pages.
const timerPage, clockPage = 5 << 8, 7 << 8

// A mapping is memory that the process has mapped through the card.
type mapping struct {
	bytes    []byte
	context  *context // nil for anonymous memory
	uar      *uar
	pins     int
	unmapped bool // but kept for its pins, as the kernel keeps pinned pages
}

// Mmap implements [sys.Kernel].
func (c *Card) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := MapUAR
	if fd == -1 {
		call = MapMemory
	} else if offset == int64(clockPage*pageSize) {
		call = MapClock
	} else if offset == int64(timerPage*pageSize) {
		call = MapTimer
	}
	m := new(mapping)
	err := c.enter(call)
	if err == nil && fd == -1 {
		m.bytes, err = unix.Mmap(fd, offset, length, prot, flags)
	} else if err == nil {
		err = c.mapDevice(m, fd, offset, length, prot, flags)
	}
	if err != nil {
		return nil, c.answer(call, err)
	}
	c.mappings = append(c.mappings, m)
	return m.bytes, nil
}

func (c *Card) mapDevice(m *mapping, fd int, offset int64, length, prot, flags int) (err error) {
	ctx := c.files[fd]
	switch {
	case ctx == nil:
		return refuse(unix.EBADF, "descriptor %d is not open", fd)
	case ctx.released:
		return unix.EIO
	case ctx.async == nil || length != pageSize || flags&unix.MAP_SHARED == 0:
		return refuse(unix.EINVAL, "needs a context, and one shared page")
	}
	if offset != int64(clockPage*pageSize) && offset != int64(timerPage*pageSize) {
		i := slices.IndexFunc(ctx.uars, func(u *uar) bool { return u.offset == offset })
		if i < 0 || ctx.uars[i].registers != 0 || prot&unix.PROT_WRITE == 0 {
			return refuse(unix.EINVAL, "no unmapped UAR to write at offset %#x", offset)
		}
		m.uar = ctx.uars[i]
	} else if prot != unix.PROT_READ {
		return refuse(unix.EPERM, "the clock page is read-only")
	} else if c.cfg.NoClock {
		return refuse(unix.EOPNOTSUPP, "the card has no clock page")
	}
	if m.bytes, err = unix.Mmap(-1, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return err
	}
	if m.uar != nil {
		m.uar.registers = mem.Addr(m.bytes)
	} else {
		// A tick is a nanosecond since 1970, in all 64 bits, so that frames of
		// any dates can wait in one ring (struct mlx5_ib_clock_info).
		native.PutUint32(m.bytes[32:], 1)
		native.PutUint64(m.bytes[40:], math.MaxUint64)
	}
	m.context = ctx
	ctx.mappings++
	return nil
}

// Munmap implements [sys.Kernel].
func (c *Card) Munmap(b []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.mappingOf(mem.Addr(b), len(b))
	if m == nil || len(m.bytes) != len(b) {
		return c.answer("munmap", refuse(unix.EINVAL, "%d bytes at %#x are not a mapping", len(b), mem.Addr(b)))
	}
	c.mappings = without(c.mappings, m)
	if m.uar != nil {
		m.uar.registers = 0
	}
	if ctx := m.context; ctx != nil {
		if ctx.mappings--; ctx.mappings == 0 && ctx.closed {
			ctx.release()
		}
	}
	m.unmapped = true
	if m.pins > 0 {
		c.fault("munmap: %d bytes are still registered with the card", len(b))
		return nil
	}
	return unix.Munmap(m.bytes)
}

func (c *Card) mappingOf(addr uintptr, length int) *mapping {
	for _, m := range c.mappings {
		if within(uint64(addr), uint64(length), uint64(mem.Addr(m.bytes)), uint64(len(m.bytes))) {
			return m
		}
	}
	return nil
}

func within(addr, length, start, size uint64) bool {
	return addr-start <= size && length <= size-(addr-start)
}

// pin charges memory to an object, as ib_umem_get does.
func (c *Card) pin(o *object, addr uintptr, length int) error {
	m := c.mappingOf(addr, length)
	size := mem.RoundUp(int(addr)%pageSize+length, pageSize)
	switch {
	case c.cfg.Memlock < 0:
		return refuse(unix.EPERM, "the memlock limit is 0")
	case length == 0 || uint64(size/pageSize) > math.MaxUint32:
		return refuse(unix.EINVAL, "%d bytes to pin", length)
	case m == nil || m.context != nil:
		return refuse(unix.EFAULT, "%d bytes at %#x are not mapped", length, addr)
	case c.cfg.Memlock > 0 && c.pinned+size > c.cfg.Memlock:
		return refuse(unix.ENOMEM, "over the memlock limit")
	}
	m.pins++
	c.pinned += size
	o.undo.Push(func() error {
		c.pinned -= size
		if m.pins--; m.pins == 0 && m.unmapped {
			return unix.Munmap(m.bytes)
		}
		return nil
	})
	return nil
}

// A ring is the memory of a queue.
type ring struct {
	entries []byte
	size    uint32 // a power of two
	record  uintptr
}

func (c *Card) pinRing(o *object, entries, record uint64, size uint32, entrySize int) (ring, error) {
	if entries%64 != 0 || record%8 != 0 {
		return ring{}, refuse(unix.EINVAL, "a ring or its doorbell record is misaligned")
	}
	length := int(size) * entrySize
	if err := c.pin(o, uintptr(entries), length); err != nil {
		return ring{}, err
	}
	if err := c.pin(o, uintptr(record), 8); err != nil {
		return ring{}, errorAfter(err, o)
	}
	return ring{mem.Slice[byte](uintptr(entries), length), size, uintptr(record)}, nil
}

// word reads one of the doorbell record's two.
func (r *ring) word(i uintptr) uint32 {
	return bits.ReverseBytes32(atomic.LoadUint32(mem.At[uint32](r.record + 4*i)))
}

// A region is registered memory.
type region struct {
	object
	domain      *domain
	key         uint32
	start       uintptr
	iova, bytes uint64
	writable    bool
}

func (r *request) regMR() error {
	const localWrite, known, optional, relaxed = 1, 0xff, 0x3ff << 20, 1 << 20
	start, access := r.in.u64(8), r.in.u32(36)
	if (start^r.in.u64(24))%uint64(pageSize) != 0 || access&^(known|optional) != 0 {
		return refuse(unix.EINVAL, "wrong address or access flags")
	}
	if err := r.card.refusal(RegRelaxedMR); err != nil && access&relaxed != 0 {
		return err
	}
	pd, err := lookup[*domain](r.context, r.in.u32(32))
	if err != nil {
		return err
	}
	mr := &region{domain: pd, key: r.card.nextNumber() << 8, start: uintptr(start), bytes: r.in.u64(16), iova: r.in.u64(24), writable: access&localWrite != 0}
	if err := r.card.pin(&mr.object, mr.start, int(mr.bytes)); err != nil {
		return err
	}
	keys := r.card.keys
	keys[mr.key] = mr
	mr.onDestroy(func() {
		delete(keys, mr.key)
		mr.domain = nil
	})
	r.out.put32(0, r.add(mr, "MR", pd), mr.key, mr.key)
	return nil
}

// A translator resolves a queue's data segments, and remembers the last key.
type translator struct {
	domain *domain
	last   *region
}

// resolve returns nil unless the segment lies in a region of the queue's domain.
func (t *translator) resolve(c *Card, segment []byte, write bool) []byte {
	length, key, addr := be.Uint32(segment), be.Uint32(segment[4:]), be.Uint64(segment[8:])
	if t.last == nil || t.last.key != key {
		t.last = c.keys[key]
	}
	mr := t.last
	if mr == nil || mr.domain != t.domain || write && !mr.writable || length == 0 || !within(addr, uint64(length), mr.iova, mr.bytes) {
		c.fault("a data segment of %d bytes at %#x with key %#x is empty or outside registered memory", length, addr, key)
		return nil
	}
	return mem.Slice[byte](mr.start+uintptr(addr-mr.iova), int(length))
}
