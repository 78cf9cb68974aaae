package xsk

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A ring has one producer and one consumer, of which the kernel is one. Its
// indexes count entries and wrap.
type ring[T any] struct {
	producer, consumer, flags *uint32
	entries                   []T
}

func (r *ring[T]) at(n uint32) *T { return &r.entries[n&uint32(len(r.entries)-1)] }

func (r *ring[T]) needsWakeup() bool {
	return atomic.LoadUint32(r.flags)&unix.XDP_RING_NEED_WAKEUP != 0
}

// open makes the ring that a socket option names, and maps it.
func (r *ring[T]) open(s *Socket, option int, page int64, layout unix.XDPRingOffset, size int) error {
	if err := unix.SetsockoptInt(s.fd, unix.SOL_XDP, option, size); err != nil {
		return fmt.Errorf("making a ring of %d entries: %w", size, err)
	}
	var entry T
	mapping, err := unix.Mmap(s.fd, page, int(layout.Desc)+size*int(unsafe.Sizeof(entry)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("mapping a ring of %d entries: %w", size, err)
	}
	s.undo.Push(func() error { return unix.Munmap(mapping) })
	_ = unix.Madvise(mapping, unix.MADV_DONTFORK) // a child's mapping would keep the queue busy
	word := func(at uint64) *uint32 { return mem.At[uint32](mem.Addr(mapping[at:])) }
	r.producer, r.consumer, r.flags = word(layout.Producer), word(layout.Consumer), word(layout.Flags)
	r.entries = mem.Slice[T](mem.Addr(mapping[layout.Desc:]), size)
	return nil
}

func getOption[T any](fd, option int, value *T) error {
	size := uint32(unsafe.Sizeof(*value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, uintptr(option), uintptr(unsafe.Pointer(value)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// kick makes a sendto or recvfrom that moves no data, but has the kernel look
// at the rings. It does not wait, so the scheduler need not know.
func kick(call uintptr, fd int) unix.Errno {
	_, _, errno := unix.RawSyscall6(call, uintptr(fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

// Layout returns where this kernel puts the parts of each ring in its mapping.
func Layout() (layout unix.XDPMmapOffsets, err error) {
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return layout, fmt.Errorf("making an AF_XDP socket: %w", err)
	}
	defer unix.Close(fd)
	err = getOption(fd, unix.XDP_MMAP_OFFSETS, &layout)
	return layout, err
}
