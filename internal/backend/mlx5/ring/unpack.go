package ring

import (
	"errors"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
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

var errLostPlace = errors.New("the card put a packet elsewhere in the striding receive queue than its completions had led to expect")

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
	// inspected says that PollRaw wants the fields that the data path does not read.
	inspected bool

	stride uint32 // the first unused one of the current entry
	lost   bool   // the card disagrees about that

	// For waiting. Places are entries, or strides, since the queue was started.
	taken, seen uint32 // places
	seenTo      uint32 // completions
}

func newUnpacker(cq *CQ) *unpacker {
	return &unpacker{counts: make([]uint32, 0, cq.Size+minisPerSlot), seenTo: cq.consumed}
}

// decompress returns the next completions of a queue without strides.
func (q *RX) decompress(most int) []cqe {
	u, cq, n := q.unpacker, q.CQ, 0
	for n < most {
		if u.next < len(u.counts) {
			n += u.expand(u.cqes[n:most])
			continue
		}
		// Only those up to the first title are completions.
		written := mem.Slice[cqe](cq.addr(cq.consumed), cq.ready(most-n))
		if len(written) == 0 {
			break
		}
		for i := range written {
			if written[i].compressed() {
				u.readBlock(cq)
				break
			}
			u.cqes[n] = written[i]
			cq.consumed++
			n++
		}
	}
	u.taken += uint32(n)
	q.finished += uint32(n)
	return u.cqes[:n]
}

// expand makes completions of as much of the block's rest as fits.
func (u *unpacker) expand(cqes []cqe) int {
	counts := u.counts[u.next:]
	counts = counts[:min(len(counts), len(cqes))]
	cqes = cqes[:len(counts)]
	if u.inspected {
		for i := range cqes {
			cqes[i] = u.title
		}
	}
	tunnel, valid, stamp, opOwn := u.title.tunnel, u.title.valid, u.title.timestamp, u.title.opOwn
	for i, count := range counts {
		cqes[i].tunnel = tunnel
		cqes[i].valid = valid
		cqes[i].byteCnt = count
		cqes[i].timestamp = stamp
		cqes[i].opOwn = opOwn
	}
	u.next += len(counts)
	cqes[len(cqes)-1].wqeCounter = be16(be16(u.title.wqeCounter) + uint16(u.next-1)) // Poll checks only the last
	return len(counts)
}

// unpackStrides returns the next packets' completions and frames.
func (q *RX) unpackStrides() ([]cqe, []uintptr) {
	u, n, before := q.unpacker, 0, q.unpacker.taken
	for n < len(u.cqes) {
		e := &u.cqes[n]
		located, ok := u.read(q.CQ, e)
		if !ok {
			break
		}
		u.frames[n] = q.frames[q.nextSlot()]
		u.taken += q.places(e.byteCnt)
		if q.findStrides(e, located, &u.frames[n]) {
			n++
		}
	}
	if n == 0 && u.taken != before { // only fillers, and no Recycle will follow
		q.Recycle()
	}
	return u.cqes[:n], u.frames[:n]
}

// read takes the next completion. Of a block's, only the first is located: it
// has its own entry and stride.
func (u *unpacker) read(cq *CQ, e *cqe) (located, ok bool) {
	if located = u.next == len(u.counts); located {
		if cq.ready(1) == 0 {
			return false, false
		}
		if *e = *mem.At[cqe](cq.addr(cq.consumed)); !e.compressed() {
			cq.consumed++
			return true, true
		}
		u.readBlock(cq)
	}
	*e = u.title
	e.byteCnt = u.counts[u.next]
	u.next++
	return located, true
}

// readBlock follows mlx5e_decompress_cqes_start.
func (u *unpacker) readBlock(cq *CQ) {
	u.title = *mem.At[cqe](cq.addr(cq.consumed))
	u.title.opOwn &^= cqeCompressed << 2
	n := cq.blockSize(&u.title)
	u.counts, u.next = u.counts[:n], 0
	for i := uint32(0); i < n; i += minisPerSlot {
		minis := cq.minis(cq.consumed, i)
		counts := (*[minisPerSlot]uint32)(u.counts[i : i+minisPerSlot])
		for j := range counts {
			counts[j] = minis[j].byteCnt
		}
	}
	for left := int(n); left > 0; { // or their last bytes could pass for completions on the next lap
		slots := mem.Slice[cqe](cq.addr(cq.consumed), min(left, cq.Size-cq.slot(cq.consumed)))
		for i := range slots {
			slots[i].opOwn = cqeInvalid << 4
		}
		cq.consumed += uint32(len(slots))
		left -= len(slots)
	}
}

func (e *cqe) compressed() bool { return e.opOwn>>2&3 == cqeCompressed }

// blockSize returns a block's number of packets, which is also that of its slots.
func (q *CQ) blockSize(title *cqe) uint32 { return min(max(be32(title.byteCnt), 1), uint32(q.Size)) }

// minis returns the array with packet i of the block that starts at entry title.
// The arrays are in its second slot, and then in every eighth.
func (q *CQ) minis(title, i uint32) *[minisPerSlot]miniCQE {
	return mem.At[[minisPerSlot]miniCQE](q.addr(title + max(i&^(minisPerSlot-1), 1)))
}

// places returns how much of the queue a completion with this byte count took.
func (q *RX) places(byteCnt uint32) uint32 {
	if q.Striding {
		return max(be32(byteCnt)>>16&stridesMask, 1)
	}
	return 1
}

// findStrides moves frame from a buffer's start to the packet, and leaves only
// the length in the completion. It reports false for a filler, with which the
// card skips the end of a buffer.
func (q *RX) findStrides(e *cqe, located bool, frame *uintptr) (isPacket bool) {
	u, count := q.unpacker, be32(e.byteCnt)
	entry, first, size := q.finished, u.stride, count&0xffff
	if u.stride += count >> 16 & stridesMask; u.stride >= Strides {
		u.stride = 0
		q.finished++
	}
	if e.opcode() != cqeReceived {
		return true
	} else if count&fillerBit != 0 {
		return false
	}
	// An error completion's count of strides is not in the headers. If it misled
	// us, old bytes would pass for new packets, with the card's word on their sums.
	if located && (uint32(be16(e.wqeCounter)) != first || int(uint32(be16(e.wqeID))-entry)&(len(q.frames)-1) != 0) {
		u.lost = true
		q.fail(errLostPlace)
	}
	*frame += uintptr(first) << uverbs.LogStride
	if e.byteCnt = be32(size); u.lost || first<<uverbs.LogStride+size > StridingBuffer {
		e.opOwn = cqeInvalid << 4
	} else if size > uint32(q.Room) { // it fitted the buffer, but would not fit a spare
		e.opOwn, e.failure().syndrome = cqeReceiveError<<4, syndromeLength
	}
	return true
}

// waitingPlaces counts the places in use. A block's slots say nothing of their
// own, so it cannot bisect; it walks on from where it stopped the last time.
func (q *RX) waitingPlaces() int {
	u, cq := q.unpacker, q.CQ
	if ahead := u.seenTo - cq.consumed; ahead == 0 || ahead > uint32(cq.Size) || u.seen-u.taken > uint32(cq.Size) {
		u.seenTo, u.seen = cq.consumed, u.taken
		for _, count := range u.counts[u.next:] {
			u.seen += q.places(count)
		}
	}
	for u.seenTo-cq.consumed < uint32(cq.Size) && cq.written(u.seenTo) {
		e, n := mem.At[cqe](cq.addr(u.seenTo)), uint32(1)
		if !e.compressed() {
			u.seen += q.places(e.byteCnt)
		} else {
			n = cq.blockSize(e)
			for i := range n {
				u.seen += q.places(cq.minis(u.seenTo, i)[i%minisPerSlot].byteCnt)
			}
		}
		u.seenTo += n
	}
	return int(min(u.seen-u.taken, uint32(cq.Size)))
}
