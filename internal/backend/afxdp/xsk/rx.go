package xsk

import (
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// An RX is a socket's receive side, and implements [backend.Queue].
//
// The fill ring has a place for every frame, so it is never full. Poll writes
// each frame that it takes straight back there, and Recycle announces them.
// Only Keep and Exchange rewrite an entry.
type RX struct {
	rx   ring[unix.XDPDesc]
	fill ring[uint64]
	// The indexes that Recycle will publish, and the entries that it will add.
	consumed, filled, taken uint32
	lastKept                uint32

	fd       int
	base     uintptr
	chunk    uint64
	pool     *mem.Pool
	trust    packet.Trust
	busyPoll bool
	ahead    [backend.BurstSize]uintptr
	joined   joined

	stampKey  atomic.Uint64 // 0 while frames have no stamps
	taiOffset time.Duration
	taiSecond uint64 // of the stamp for which taiOffset was read
}

// joined holds a burst's copies of the frames that came in several buffers.
type joined struct {
	pool   *mem.Pool // nil without multi-buffer
	room   int
	frames [backend.BurstSize]uintptr
}

func (q *RX) stock(frames int) {
	for i := range uint32(frames) {
		*q.fill.at(i) = uint64(i) * q.chunk
	}
	q.filled = uint32(frames)
	mmio.Publish(q.fill.producer, q.filled)
}

// Poll implements [backend.Queue].
func (q *RX) Poll(b *backend.Burst) int {
	ready := atomic.LoadUint32(q.rx.producer) - q.consumed
	if ready == 0 {
		if !q.busyPoll && !q.fill.needsWakeup() {
			return 0
		}
		kick(unix.SYS_RECVFROM, q.fd)
		ready = atomic.LoadUint32(q.rx.producer) - q.consumed
		if ready == 0 {
			return 0
		}
	}
	ahead := q.ahead[:min(ready, backend.BurstSize)]
	for i := range ahead {
		ahead[i] = q.base + uintptr(q.rx.at(q.consumed+uint32(i)).Addr)
	}
	mmio.Prefetch(ahead)
	rules := b.Rules.Load()
	stampKey := q.stampKey.Load()
	packets := 0
	for ; packets < backend.BurstSize && q.taken < ready; packets++ {
		if q.continues(q.taken) && !q.skipAbandoned(ready) {
			break
		}
		var arrival uint64
		if stampKey != 0 {
			arrival = q.takeStamp(stampKey)
		}
		frame, more := q.next()
		if more {
			frame = q.join(frame, q.joined.frames[packets])
			if frame == nil {
				b.Drops[drop.TooLong]++
				continue
			}
		}
		place := b.N
		b.AddUnverified(rules, frame, q.trust)
		b.Descs[place].Stamp = arrival // unused if the frame was refused
	}
	if packets == 0 {
		q.Recycle() // there were only abandoned buffers, and no burst follows
	}
	return packets
}

// next takes a buffer, and says whether its frame goes on in another.
func (q *RX) next() (buffer []byte, more bool) {
	d := q.rx.at(q.consumed + q.taken)
	*q.fill.at(q.filled + q.taken) = d.Addr &^ (q.chunk - 1)
	q.taken++
	return mem.Slice[byte](q.base+uintptr(d.Addr), int(d.Len)), d.Options&unix.XDP_PKT_CONTD != 0
}

// join copies a frame's buffers, whose last skipAbandoned has seen, into one.
// It returns nil if they do not fit.
func (q *RX) join(buffer []byte, into uintptr) []byte {
	frame := mem.Slice[byte](into, q.joined.room)
	size := copy(frame, buffer)
	for more := true; more; size += len(buffer) {
		buffer, more = q.next()
		copy(frame[min(size, len(frame)):], buffer)
	}
	if size > len(frame) {
		return nil
	}
	return frame[:size]
}

// Recycle implements [backend.Queue]. The receive ring is freed first, so that
// it has room for the frames.
func (q *RX) Recycle() {
	q.consumed, q.filled, q.taken, q.lastKept = q.consumed+q.taken, q.filled+q.taken, 0, 0
	mmio.Publish(q.rx.consumer, q.consumed)
	mmio.Publish(q.fill.producer, q.filled)
	if !q.busyPoll && q.fill.needsWakeup() {
		kick(unix.SYS_RECVFROM, q.fd)
	}
}

// Keep implements [backend.Queue] by giving the fill ring a spare frame instead.
func (q *RX) Keep(h *backend.Held) bool {
	if entry := q.fillEntry(h.Desc.Frame); entry != nil {
		frame := q.base + uintptr(*entry)
		ok := h.Replace(q.pool, &frame)
		*entry = uint64(frame - q.base)
		return ok
	}
	i := slices.Index(q.joined.frames[:], h.Desc.Frame)
	return i >= 0 && h.Replace(q.joined.pool, &q.joined.frames[i])
}

// fillEntry returns the entry that will give back a frame of the burst, or nil.
// Packets are mostly asked for in order, so the search starts at the last one.
func (q *RX) fillEntry(frame uintptr) *uint64 {
	chunk, n := uint64(frame-q.base)&^(q.chunk-1), q.lastKept
	for range q.taken {
		if entry := q.fill.at(q.filled + n); *entry == chunk {
			q.lastKept = n
			return entry
		}
		n++
		if n == q.taken {
			n = 0
		}
	}
	return nil
}

// Exchange implements [sendring.Exchanger]. It copies if the ring is another
// socket's or has been packed, and for a frame that came in several buffers.
func (q *RX) Exchange(r *sendring.Ring, received []uintptr) {
	if !q.pool.Contains(r.Base) || uint64(r.Stride) != q.chunk {
		r.PostCopies(received)
		return
	}
	for i, frame := range received {
		entry := q.fillEntry(frame)
		if entry == nil {
			r.PostCopies(received[i : i+1])
			continue
		}
		slot, chunk := r.Slot(r.Posted), q.base+uintptr(*entry)
		*entry = uint64(r.Buffers[slot] - q.base)
		r.Buffers[slot] = chunk
		r.Frames[slot].Offset += uint16(frame - chunk)
		r.Posted++
	}
}

// Arm implements [backend.Queue].
func (q *RX) Arm() int { return q.fd }

// Woken implements [backend.Queue]. The socket is readable while packets wait,
// so there is nothing to clear.
func (q *RX) Woken() {}

// Fill implements [backend.Queue].
func (q *RX) Fill() (waiting, size int) {
	return int(atomic.LoadUint32(q.rx.producer) - q.consumed - q.taken), len(q.rx.entries)
}
