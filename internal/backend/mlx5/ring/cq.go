// Package ring is the mlx5 data path: the queues that a tile shares with the
// card. It makes no system call, except to acknowledge a wake-up.
package ring

import (
	"fmt"
	"math/bits"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
)

// No header names these three; they come from the kernel's code.
const (
	recordConsumed = 0 // create_cq_kernel: set_ci_db
	recordArm      = 1 // create_cq_kernel: arm_db
	cqeTunnelled   = 1 // cqe_is_tunneled
)

const counterMask = 1<<24 - 1

// Both supported processors are little-endian.
func be16(v uint16) uint16 { return bits.ReverseBytes16(v) }
func be32(v uint32) uint32 { return bits.ReverseBytes32(v) }
func be64(v uint64) uint64 { return bits.ReverseBytes64(v) }

// Memory locates a queue.
type Memory struct {
	Entries uintptr
	Size    int // a power of two
	Record  uintptr
}

func (m Memory) record(word int) *uint32 { return &mem.At[[2]uint32](m.Record)[word] }

// A CQ is a completion queue.
type CQ struct {
	Memory
	// Number is set once the kernel has made the queue.
	Number uint32

	uar      uintptr
	consumed uint32
	events   uint32
}

// NewCQ marks every entry as unwritten, as must be done before the card sees them.
func NewCQ(m Memory, uar uintptr) *CQ {
	entries := mem.Slice[cqe](m.Entries, m.Size)
	for i := range entries {
		entries[i].opOwn = cqeInvalid << 4
	}
	return &CQ{Memory: m, uar: uar}
}

func (q *CQ) slot(n uint32) int { return int(n) & (q.Size - 1) }

func (q *CQ) addr(n uint32) uintptr { return q.Entries + uintptr(q.slot(n))*CQESize }

// owner returns the owner bit that the card writes on the lap of entry n.
func (q *CQ) owner(n uint32) uint32 { return min(n&uint32(q.Size), 1) }

// ready counts the next written entries, up to most and to the ring's end.
func (q *CQ) ready(most int) int {
	return mmio.Owned(q.addr(q.consumed), min(most, q.Size-q.slot(q.consumed)), q.owner(q.consumed))
}

// written reports whether the card has written entry n, which may then be read.
func (q *CQ) written(n uint32) bool {
	last := mmio.Load(mem.At[uint32](q.addr(n)+CQESize-4)) >> 24
	return last < cqeInvalid<<4 && last&1 == q.owner(n)
}

// waiting counts all written entries by bisection, as they are written in order.
func (q *CQ) waiting() int {
	low, high := 0, q.Size
	for probe := 0; low < high; probe = (low + high) / 2 {
		if q.written(q.consumed + uint32(probe)) {
			low = probe + 1
		} else {
			high = probe
		}
	}
	return low
}

// publish lets the card reuse the consumed entries.
func (q *CQ) publish() { mmio.Publish(q.record(recordConsumed), be32(q.consumed&counterMask)) }

// arm asks for one event, at once if an entry is waiting.
func (q *CQ) arm() {
	request := be32(q.events&3<<28 | q.consumed&counterMask)
	mmio.Ring(q.record(recordArm), request, q.uar+uarArm, uint64(request)|uint64(be32(q.Number))<<32)
}

func (e *cqe) opcode() uint8 { return e.opOwn >> 4 }

func (e *cqe) completes(entry uint32) bool { return be16(e.wqeCounter) == uint16(entry) }

func (e *cqe) failure() *errorCQE { return mem.At[errorCQE](mem.AddrOf(e)) }

func (e *cqe) err(queue string) error {
	f := e.failure()
	return fmt.Errorf("the %s queue failed with opcode %d, syndrome %#x and vendor syndrome %#x", queue, e.opcode(), f.syndrome, f.vendorSyndrome)
}
