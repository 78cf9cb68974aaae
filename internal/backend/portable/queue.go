package portable

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/spool"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const (
	frameRoom = header.Received6Size + 1<<16
	// A burst's frames lie end to end. It stops early if the next might not fit.
	burstRoom = 4 * frameRoom
)

// A queue is the datagrams that wait for one tile, and implements [backend.Queue].
type queue struct {
	cfg     *backend.Config
	tile    int
	limit   int // in bytes
	frames  *mem.Region
	pool    *mem.Pool
	dropped atomic.Uint64

	mu      sync.Mutex
	waiting spool.Spool
	count   atomic.Int64
}

func newQueue(cfg *backend.Config, tile, limit int) (*queue, error) {
	frames, err := mem.Map(mem.System{}, burstRoom)
	if err != nil {
		return nil, err
	}
	spares, err := mem.Map(mem.System{}, frameRoom*cfg.Spares)
	if err != nil {
		return nil, errors.Join(err, frames.Close())
	}
	return &queue{cfg: cfg, tile: tile, limit: limit, frames: frames, pool: mem.NewPool(spares, frameRoom, 0, cfg.Spares)}, nil
}

func (q *queue) close() error { return errors.Join(q.frames.Close(), q.pool.Close()) }

func (q *queue) put(src, dst netip.AddrPort, payload []byte) {
	q.mu.Lock()
	taken := q.waiting.Put(src, dst, payload, q.limit)
	q.mu.Unlock()
	if !taken {
		q.dropped.Add(1)
		return
	}
	q.count.Add(1)
	q.cfg.Wake(q.tile)
}

// Poll implements [backend.Queue].
func (q *queue) Poll(b *backend.Burst) (taken int) {
	if q.count.Load() <= 0 {
		return 0
	}
	q.mu.Lock()
	q.waiting.Swap()
	q.mu.Unlock()
	rules, room := b.Rules.Load(), q.frames.Bytes
	for ; taken < backend.BurstSize && len(room) >= frameRoom && q.waiting.Readable(); taken++ {
		item, payload := q.waiting.Front()
		size := header.PutReceived(room, item.Src, item.Dst, len(payload))
		size += copy(room[size:], payload)
		q.waiting.Pop()
		d := &b.Descs[b.N]
		if reason := rules.FrameOnSocket(room[:size], q.cfg.Trust|packet.TrustUnfinished, d); reason != drop.None {
			b.Drops[reason]++
			continue
		}
		d.Stamp, d.Flags = 0, packet.ViaKernel
		b.Commit()
		room = room[size:]
	}
	q.count.Add(int64(-taken))
	return taken
}

// Recycle implements [backend.Queue]. The next Poll overwrites the frames.
func (*queue) Recycle() {}

// Keep implements [backend.Queue] by copying the packet into a spare frame.
func (q *queue) Keep(h *backend.Held) bool {
	frame, ok := q.pool.Spare()
	if ok {
		copy(mem.Slice[byte](frame, frameRoom), h.Desc.Bytes())
		h.Desc.Frame = frame
		h.Pool, h.Ticket = q.pool, q.pool.Hold(frame)
	}
	return ok
}

// UnixNano implements [backend.Queue].
func (*queue) UnixNano(uint64) int64 { return backend.NoTime }

// Arm implements [backend.Queue].
func (*queue) Arm() int { return backend.WakesTile }

// Woken implements [backend.Queue].
func (*queue) Woken() {}

// Fill implements [backend.Queue]. The size is that for empty datagrams.
func (q *queue) Fill() (waiting, size int) {
	return int(max(q.count.Load(), 0)), spool.Capacity(q.limit)
}
