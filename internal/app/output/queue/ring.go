package queue

import (
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// Descs returns the descriptors of a batch's packets.
func Descs(b *tile.Batch) []packet.Desc { return mem.Cast[packet.Desc](b.Packets()) }

// ownChunks is how many chunks a ring keeps to itself: one to fill while one is
// written. So a busy tile cannot take all the room from a quiet one.
const ownChunks = 2

// The newest chunk of a ring is in one of these states. Older ones are sealed.
const (
	sealed  = iota // it is the writer's
	idle           // the tile may add to it, or the writer may seal it
	filling        // a handler is adding to it

	stateBits = 2
	stateMask = 1<<stateBits - 1
)

// A Ring carries one tile's chunks to the writer, in order and with no lock. The
// writer takes the newest chunk whenever no handler is running, so a packet never
// waits for its chunk to fill.
type Ring[N any] struct {
	queue *Queue[N]
	slots []*Chunk[N]
	// tail is the number of chunks ever added, above the state of the newest.
	tail atomic.Uint64

	// The writer hands the ring's own chunks back through spare.
	own, spare [ownChunks]atomic.Pointer[Chunk[N]]
	room       chan struct{} // wakes a handler of a lossless queue

	accepted atomic.Uint64
	written  atomic.Uint64
	refused  [maxReasons]atomic.Uint64

	head uint64 // the number of chunks ever taken; the writer's alone
}

// Add copies some of a batch's packets. Only the ring's tile may call it.
func (r *Ring[N]) Add(b *tile.Batch, which kind.Selection, flow *string) {
	if which == 0 {
		return
	}
	c, added := r.resume()
	var accepted uint64
	for descs := Descs(b); which != 0; which = which.Rest() {
		i := which.First()
		if c == nil || !c.hasRoom(len(descs[i].Head())+len(descs[i].Tail())+MaxFraming) {
			if c != nil {
				r.publish(accepted, added, sealed)
				accepted = 0
			}
			c = r.emptyChunk()
			if c == nil {
				r.refused[Full].Add(uint64(which.Len()))
				return
			}
			r.slots[added%uint64(len(r.slots))] = c
			added++
		}
		if why := r.queue.writer.Encode(c, b, i, flow); why == Sent {
			accepted++
		} else {
			r.refused[why].Add(1)
		}
	}
	r.publish(accepted, added, idle)
}

// Waiting reports whether the writer has yet to finish with any of the ring's packets.
func (r *Ring[N]) Waiting() bool { return r.written.Load() != r.accepted.Load() }

// resume returns the newest chunk, unless the writer has sealed it.
func (r *Ring[N]) resume() (c *Chunk[N], added uint64) {
	tail := r.tail.Load()
	added = tail >> stateBits
	if tail&stateMask == idle && r.tail.CompareAndSwap(tail, added<<stateBits|filling) {
		c = r.slots[(added-1)%uint64(len(r.slots))]
	}
	return c, added
}

// publish counts packets before the writer can, so that Queued is never negative.
func (r *Ring[N]) publish(accepted, added, state uint64) {
	r.accepted.Add(accepted)
	r.tail.Store(added<<stateBits | state)
	r.queue.wake()
}

// emptyChunk returns nil if the queue is full.
func (r *Ring[N]) emptyChunk() *Chunk[N] {
	for {
		for i := range ownChunks {
			if r.spare[i].Load() != nil {
				return r.spare[i].Swap(nil)
			}
			if r.own[i].Load() == nil {
				r.own[i].Store(newChunk[N](r.queue.lender.chunkSize))
				return r.own[i].Load()
			}
		}
		if c := r.queue.lender.lend(); c != nil || !r.queue.env.Lossless {
			return c
		}
		<-r.room
	}
}

// take returns the oldest chunk, or nil if there is none or a handler has it.
func (r *Ring[N]) take() *Chunk[N] {
	tail := r.tail.Load()
	added := tail >> stateBits
	if r.head == added {
		return nil
	}
	if r.head == added-1 && tail&stateMask != sealed {
		if tail&stateMask == filling || !r.tail.CompareAndSwap(tail, added<<stateBits+sealed) {
			return nil // the handler signals when it is done
		}
	}
	c := r.slots[r.head%uint64(len(r.slots))]
	r.head++
	return c
}

// recycle takes back a chunk that has been written.
func (r *Ring[N]) recycle(c *Chunk[N]) {
	defer signal(r.room)
	r.written.Add(uint64(c.Len()))
	c.reset()
	for i := range ownChunks {
		if r.own[i].Load() == c {
			r.spare[i].Store(c)
			return
		}
	}
	r.queue.lender.takeBack(c)
}

// signal takes no lock while an earlier signal is pending.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
