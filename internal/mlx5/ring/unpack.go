package ring

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/mem"
	"github.com/millrace-io/millrace/internal/uverbs"
)

const (
	// Strides is how many packets a striding entry can hold, at most.
	Strides = 1 << uverbs.LogStrides
	// StridingBuffer is the size of such an entry's buffer.
	StridingBuffer = Strides << uverbs.LogStride

	// The byte count of a strided completion (struct mpwrq_cqe_bc).
	fillerBit   = 1 << 31
	stridesMask = 0x3fff
)

// EntrySize returns the size of a receive queue's entry.
func EntrySize(striding bool) int {
	if striding {
		return 2 * SegmentSize
	}
	return SegmentSize
}

// An unpacker turns compressed and strided completions into plain ones, so that
// one parser serves every kind of queue.
type unpacker struct {
	cqes   [backend.BurstSize]cqe
	frames [backend.BurstSize]uintptr

	// The rest of a compressed block. It is copied out at once, as its slots
	// must be free before its entries are reposted.
	title  cqe
	counts []uint32
	next   int

	stride uint32 // the first unused one of the current entry
}

func newUnpacker(cqSize int) *unpacker { return &unpacker{counts: make([]uint32, 0, cqSize)} }

// unpack returns the next packets' completions and frames.
func (q *RX) unpack() ([]cqe, []uintptr) {
	u, n, before := q.unpacker, 0, q.CQ.consumed
	for n < len(u.cqes) && u.read(q.CQ, &u.cqes[n]) {
		e := &u.cqes[n]
		u.frames[n] = q.frames[int(q.finished)&(len(q.frames)-1)]
		if !q.Striding {
			q.finished++
			n++
		} else if q.findStrides(e, &u.frames[n]) {
			n++
		}
	}
	if n == 0 && q.CQ.consumed != before { // only fillers, and no Recycle will follow
		q.Recycle()
	}
	return u.cqes[:n], u.frames[:n]
}

func (u *unpacker) read(cq *CQ, e *cqe) bool {
	for u.next == len(u.counts) {
		if cq.ready(1) == 0 {
			return false
		}
		if *e = *mem.At[cqe](cq.addr(cq.consumed)); e.opOwn>>2&3 != cqeCompressed {
			cq.consumed++
			return true
		}
		u.title = *e
		u.readBlock(cq)
	}
	*e = u.title
	e.byteCnt, e.opOwn = u.counts[u.next], e.opOwn&0xf0
	u.next++
	return true
}

// readBlock follows mlx5e_decompress_cqes_start. A block of n packets takes n
// slots, with its arrays in the second and then in every eighth.
func (u *unpacker) readBlock(cq *CQ) {
	n := min(max(be32(u.title.byteCnt), 1), uint32(cq.Size))
	u.counts, u.next = u.counts[:0], 0
	for i := range n {
		minis := mem.At[[minisPerSlot]miniCQE](cq.addr(cq.consumed + max(i&^(minisPerSlot-1), 1)))
		u.counts = append(u.counts, minis[i%minisPerSlot].byteCnt)
	}
	for range n { // or their last bytes could pass for completions on the next lap
		mem.At[cqe](cq.addr(cq.consumed)).opOwn = cqeInvalid << 4
		cq.consumed++
	}
}

// findStrides moves frame from a buffer's start to the packet, and leaves only
// the length in the completion. It reports false for a filler, with which the
// card skips the end of a buffer.
func (q *RX) findStrides(e *cqe, frame *uintptr) (isPacket bool) {
	u, count := q.unpacker, be32(e.byteCnt)
	first, size := u.stride, count&0xffff
	if u.stride += count >> 16 & stridesMask; u.stride >= Strides {
		u.stride = 0
		q.finished++
	}
	if e.opcode() != cqeReceived {
		return true
	}
	*frame += uintptr(first) << uverbs.LogStride
	if e.byteCnt = be32(size); first<<uverbs.LogStride+size > StridingBuffer {
		e.opOwn = cqeInvalid << 4
	} else if size > uint32(q.Room) { // it fitted the buffer, but would not fit a spare
		e.opOwn, e.failure().syndrome = cqeReceiveError<<4, syndromeLength
	}
	return count&fillerBit == 0
}
