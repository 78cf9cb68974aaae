package ring

import (
	"bytes"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// Exchange implements [sendring.Exchanger]. It copies if the ring's memory has
// another key, and with striding, where one packet would hold a whole buffer.
func (q *RX) Exchange(r *sendring.Ring, received []uintptr) {
	if q.Striding || !q.Pool.Contains(r.Base) {
		r.PostCopies(received)
		return
	}
	if len(q.slots) < q.Pool.Frames() { // send frames can now come to be posted too
		q.slots = append(q.slots, make([]uint16, q.Pool.Frames()-len(q.slots))...)
	}
	for len(received) > 0 {
		buffers := r.Buffers[r.Slot(r.Posted):]
		buffers = buffers[:min(len(buffers), len(received))]
		n := len(buffers)
		if !q.swapRow(buffers, received[:n]) {
			n = q.swap(buffers, received)
		}
		r.Posted += uint32(n)
		if n == 0 {
			n = 1
			r.PostCopies(received[:n])
		}
		received = received[n:]
	}
}

// swapRow is swap for the frames of consecutive entries, as a whole burst's are,
// which need not be looked up one by one. It does nothing for others.
func (q *RX) swapRow(buffers, received []uintptr) bool {
	const shortestRow = 8
	index, slots := q.Pool.Indexer, q.slots
	at := index.Index(received[0])
	if len(received) < shortestRow || uint(at) >= uint(len(slots)) {
		return false
	}
	first := slots[at]
	row := q.frames[first:]
	if len(row) < len(received) || !bytes.Equal(mem.Cast[byte](row[:len(received)]), mem.Cast[byte](received)) {
		return false
	}
	copy(row, buffers)
	entries := mem.Slice[dataSegment](q.WQ.Entries+uintptr(first)*SegmentSize, len(buffers))
	for i, free := range buffers {
		entries[i].addr = be64(uint64(free))
		slots[index.Index(free)] = first + uint16(i)
	}
	copy(buffers, received)
	return true
}

// swap stops at a frame that is not the queue's, as when a handler has put one
// packet in its batch twice.
func (q *RX) swap(buffers, received []uintptr) int {
	index, slots, frames, entries := q.Pool.Indexer, q.slots, q.frames, q.WQ.Entries
	for i, frame := range received[:len(buffers)] {
		at := index.Index(frame)
		if uint(at) >= uint(len(slots)) || frames[slots[at]] != frame {
			return i
		}
		slot, free := slots[at], buffers[i]
		buffers[i] = frame
		frames[slot] = free
		slots[index.Index(free)] = slot
		mem.At[dataSegment](entries + uintptr(slot)*SegmentSize).addr = be64(uint64(free))
	}
	return len(buffers)
}
