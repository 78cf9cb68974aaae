package memif

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/memif/shm"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// largeRoom holds the longest frame that a packet's descriptor can describe.
const largeRoom = 1<<16 + 4096

// linesToPrefetch is enough for the processor to see where a checksum is reading.
const linesToPrefetch = 3

// A receiver is a ring toward the client, and implements [backend.Queue]. It keeps
// its own list of the buffers, and takes only lengths and flags from the server.
type receiver struct {
	ring    shm.Ring
	region  uint16
	pool    *mem.Pool
	buffers []uintptr // by slot
	trust   packet.Trust

	consumed, taken uint16
	lastKept        uint16
	armed           bool
	prefetched      uint16 // frames after consumed
	lines           [linesToPrefetch * backend.BurstSize]uintptr
	signals         [8]byte

	// A frame that came in several buffers is joined in one of large's.
	large  *mem.Pool
	joined uintptr
}

func newReceiver(ring shm.Ring, region uint16, pool *mem.Pool, cfg *backend.Config) (*receiver, error) {
	memory, err := mem.Map(mem.System{}, largeRoom*(1+cfg.Spares))
	if err != nil {
		return nil, err
	}
	q := &receiver{ring: ring, region: region, pool: pool, buffers: make([]uintptr, ring.Size())}
	q.trust = cfg.Trust | packet.TrustUnfinished // the server may have had them from a kernel
	q.large = mem.NewPool(memory, largeRoom, 1, cfg.Spares)
	q.joined = q.large.Frame(0)
	for i := range q.buffers {
		q.buffers[i] = pool.Frame(i)
	}
	return q, nil
}

func (q *receiver) start() {
	q.ring.AskForInterrupts(false)
	q.offer(0, uint16(q.ring.Size()))
}

// offer gives the server the buffers of n slots, up to a whole ring past consumed.
func (q *receiver) offer(first, n uint16) {
	base := q.pool.Frame(0)
	for index := first; index != first+n; index++ {
		*q.ring.At(index) = shm.Descriptor{Region: q.region, Length: bufferSize, Offset: uint32(q.buffers[q.ring.Slot(index)] - base)}
	}
	q.ring.SetHead(q.consumed + uint16(q.ring.Size()))
}

func (q *receiver) ready() uint16 { return min(q.ring.Tail()-q.consumed, uint16(q.ring.Size())) }

// Poll implements [backend.Queue].
func (q *receiver) Poll(b *backend.Burst) int {
	ready := q.ready()
	if ready == 0 {
		return 0
	}
	if q.armed {
		q.armed = false
		q.ring.AskForInterrupts(false)
	}
	n := int(min(ready, backend.BurstSize))
	q.prefetch(q.consumed+q.prefetched, uint16(n)-min(q.prefetched, uint16(n)))
	rules := b.Rules.Load()
	for i := range n {
		index := q.consumed + uint16(i)
		if i%prefetchStep == 0 && i+backend.BurstSize+prefetchStep <= int(ready) {
			q.prefetch(index+backend.BurstSize, prefetchStep)
		}
		d, buffer := q.ring.At(index), q.buffers[q.ring.Slot(index)]
		if length := d.Length; d.Flags&shm.FlagNext == 0 && length <= bufferSize {
			b.AddUnverified(rules, mem.Slice[byte](buffer, int(length)), q.trust)
			continue
		}
		q.taken, q.prefetched = uint16(i), 0
		q.takeChain(b, rules, ready)
		return i + 1 // there is room for one joined frame in a burst
	}
	q.taken = uint16(n)
	q.prefetched = min(ready-q.taken, backend.BurstSize) / prefetchStep * prefetchStep
	return n
}

// prefetchStep spreads the fetching of the next burst over the work on this one.
const prefetchStep = 8

// prefetch asks for the first lines of n frames, which are in the server's cache.
func (q *receiver) prefetch(first, n uint16) {
	const line = 64
	lines := 0
	for index := first; index != first+n; index++ {
		buffer, length := q.buffers[q.ring.Slot(index)], q.ring.At(index).Length
		for at := range uint32(linesToPrefetch) {
			q.lines[lines] = buffer + uintptr(at*line)
			if at*line < length {
				lines++
			}
		}
	}
	mmio.Prefetch(q.lines[:lines])
}

func (q *receiver) takeChain(b *backend.Burst, rules *classify.Table, ready uint16) {
	frame, size := mem.Slice[byte](q.joined, largeRoom), 0
	sound := true
	for more := true; more; q.taken++ {
		if q.taken == ready { // a server announces whole frames
			sound = false
			break
		}
		index := q.consumed + q.taken
		d := *q.ring.At(index)
		sound = sound && d.Length <= bufferSize
		buffer := mem.Slice[byte](q.buffers[q.ring.Slot(index)], int(min(d.Length, bufferSize)))
		copy(frame[min(size, largeRoom):], buffer)
		size += len(buffer)
		more = d.Flags&shm.FlagNext != 0
	}
	switch {
	case !sound:
		b.Drops[drop.ReceiveError]++
	case size > largeRoom:
		b.Drops[drop.TooLong]++
	default:
		b.AddUnverified(rules, frame[:size], q.trust)
	}
}

// Recycle implements [backend.Queue].
func (q *receiver) Recycle() {
	first, n := q.consumed, q.taken
	q.consumed += n
	q.taken, q.lastKept = 0, 0
	q.offer(first, n)
}

// Keep implements [backend.Queue] by giving the slot a spare buffer instead.
func (q *receiver) Keep(h *backend.Held) bool {
	if h.Desc.Frame == q.joined {
		return h.Replace(q.large, &q.joined)
	}
	for i := range q.taken { // packets are mostly kept in order
		n := (q.lastKept + i) % q.taken
		if buffer := &q.buffers[q.ring.Slot(q.consumed+n)]; *buffer == h.Desc.Frame {
			q.lastKept = n
			return h.Replace(q.pool, buffer)
		}
	}
	return false
}

// UnixNano implements [backend.Queue]. The protocol carries no time.
func (q *receiver) UnixNano(uint64) int64 { return backend.NoTime }

// Arm implements [backend.Queue].
func (q *receiver) Arm() int {
	q.armed = true
	q.ring.AskForInterrupts(true)
	return q.ring.Interrupt
}

// Woken implements [backend.Queue].
func (q *receiver) Woken() {
	_, _ = unix.Read(q.ring.Interrupt, q.signals[:]) // it fails if nothing was signalled
}

// Fill implements [backend.Queue].
func (q *receiver) Fill() (waiting, size int) { return int(q.ready() - q.taken), q.ring.Size() }
