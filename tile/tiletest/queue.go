package tiletest

import (
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// slack follows each frame, so that even an empty payload points into its own memory.
const slack = 64

type arrival struct {
	frame []byte // nil if it is too long to build
	time  time.Time
}

// A keptFrame has a pool of its own, whose one spare comes back when it is released.
type keptFrame struct {
	frame []byte
	pool  *mem.Pool
}

// A queue implements [backend.Queue]. It never uses a frame twice, so poison stays.
type queue struct {
	waiting   []arrival
	burst     [][]byte
	kept      []keptFrame
	keepLimit *int
	// A packet has its frame's address as an integer, which the collector cannot see.
	frames [][]byte
}

func (q *queue) copyOf(frame []byte) []byte {
	own := append(make([]byte, 0, len(frame)+slack), frame...)
	q.frames = append(q.frames, own)
	return own
}

func (q *queue) Poll(b *backend.Burst) int {
	n := min(len(q.waiting), backend.BurstSize)
	for _, a := range q.waiting[:n] {
		if a.frame == nil {
			b.Drops[drop.TooLong]++
			continue
		}
		frame := q.copyOf(a.frame)
		q.burst = append(q.burst, frame)
		b.Add(b.Rules.Load(), frame, packet.TrustAll, uint64(a.time.UnixNano()))
	}
	q.waiting = q.waiting[n:]
	return n
}

func (q *queue) Recycle() {
	for _, frame := range q.burst {
		poison(frame)
	}
	q.burst = nil
}

// Keep copies, as sockets do, so a slice that was taken before it is poisoned.
func (q *queue) Keep(h *backend.Held) bool {
	if len(q.kept) >= *q.keepLimit {
		q.poisonReleased()
	}
	if len(q.kept) >= *q.keepLimit {
		return false
	}
	frame := q.copyOf(h.Desc.Bytes())
	h.Pool = mem.NewPool(&mem.Region{Bytes: frame}, len(frame), 0, 1)
	h.Desc.Frame, _ = h.Pool.Spare()
	h.Ticket = h.Pool.Hold(h.Desc.Frame)
	q.kept = append(q.kept, keptFrame{frame, h.Pool})
	return true
}

func (q *queue) poisonReleased() {
	q.kept = slices.DeleteFunc(q.kept, func(k keptFrame) bool {
		_, released := k.pool.Spare()
		if released {
			poison(k.frame)
		}
		return released
	})
}

func poison(frame []byte) {
	for i := range frame {
		frame[i] = Poison
	}
}

func (*queue) UnixNano(stamp uint64) int64 { return int64(stamp) }
func (*queue) Arm() int                    { return backend.NoDescriptor }
func (*queue) Woken()                      {}
func (q *queue) Fill() (waiting, size int) { return len(q.waiting), len(q.waiting) }
