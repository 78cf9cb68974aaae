package output

import (
	"errors"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/tile"
)

const (
	chunkRecords = 1024
	chunkBytes   = 160 << 10 // with its records, 256 KiB
	queueChunks  = 128

	defaultQueueSize = 32 << 20

	// closeTimeout is how long Close waits for a writer that makes no progress.
	closeTimeout = 5 * time.Second
)

// A record is a copy of a packet, on its way to a writer.
type record struct {
	unixNano int64
	flow     *string
	src, dst netip.AddrPort
	at, end  uint32 // in the chunk's data
	tile     uint16
	encap    tile.Encap
	isUDP    bool
}

type chunk struct {
	records []record
	data    []byte
}

func (c *chunk) bytes(r *record) []byte { return c.data[r.at:r.end] }

// A writer does an output's slow work, on the queue's goroutine.
type writer interface {
	// write returns how many of the chunk's records it wrote; if not all, why.
	write(c *chunk) (int, error)
	close() error
}

// A queue copies packets from tiles to a writer, so that a slow one holds no
// frames and stalls no tile. Its memory grows only when the writer falls
// behind, to 32 MiB at most.
type queue struct {
	writer writer
	env    Env
	done   chan struct{}

	mu            sync.Mutex
	changed       sync.Cond
	waiting, free []*chunk
	chunks        int
	closed        bool
	err           error

	queued, sent, full, failed uint64
}

func newQueue(w writer, env Env) *queue {
	q := &queue{writer: w, env: env, done: make(chan struct{}), waiting: make([]*chunk, 0, queueChunks)}
	q.changed.L = &q.mu
	go q.run()
	return q
}

func (q *queue) NewHandler(flow string, tileID int) tile.Handler {
	return func(b *tile.Batch) {
		packets := b.Packets()
		q.mu.Lock()
		for i := range packets {
			p := &packets[i]
			c := q.chunkFor(len(p.Payload()))
			if c == nil {
				q.full += uint64(len(packets) - i)
				break
			}
			at := len(c.data)
			c.data = append(c.data, p.Payload()...)
			c.records = append(c.records, record{
				b.Time(p).UnixNano(), &flow, p.Src(), p.Dst(), uint32(at), uint32(len(c.data)), uint16(tileID), p.Encap(), p.IsUDP(),
			})
			q.queued++
		}
		q.mu.Unlock()
		q.changed.Broadcast()
	}
}

// chunkFor returns a waiting chunk with room for a record, or nil if the queue is full.
func (q *queue) chunkFor(size int) *chunk {
	for {
		if n := len(q.waiting); n > 0 {
			if c := q.waiting[n-1]; len(c.records) < chunkRecords && len(c.data)+size <= chunkBytes {
				return c
			}
		}
		switch n := len(q.free); {
		case n > 0:
			q.waiting, q.free = append(q.waiting, q.free[n-1]), q.free[:n-1]
		case q.chunks < queueChunks && (!q.env.Lossless || q.chunks < 4):
			q.chunks++
			q.free = append(q.free, &chunk{make([]record, 0, chunkRecords), make([]byte, 0, chunkBytes)})
		case q.env.Lossless:
			q.changed.Broadcast()
			q.changed.Wait()
		default:
			return nil
		}
	}
}

func (q *queue) run() {
	defer close(q.done)
	failing := false
	for c := q.take(); c != nil; c = q.take() {
		n, err := q.writer.write(c)
		if err != nil && !failing {
			q.env.Log.Error("the output is losing packets", zap.Error(err))
		} else if err == nil && failing {
			q.env.Log.Info("the output works again")
		}
		failing = err != nil
		q.finish(c, n, err)
	}
}

func (q *queue) take() *chunk {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) == 0 {
		if q.closed {
			return nil
		}
		q.changed.Wait()
	}
	c := q.waiting[0]
	q.waiting = append(q.waiting[:0], q.waiting[1:]...)
	return c
}

func (q *queue) finish(c *chunk, written int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.queued == 0 { // Close gave up, and has counted them
		return
	}
	q.queued -= uint64(len(c.records))
	q.sent += uint64(written)
	q.failed += uint64(len(c.records) - written)
	if q.err == nil {
		q.err = err
	}
	c.records, c.data = c.records[:0], c.data[:0]
	q.free = append(q.free, c)
	q.changed.Broadcast()
}

func (q *queue) Stats() Stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	return Stats{Sent: q.sent, Drops: map[string]uint64{"queue_full": q.full, "write_error": q.failed}, Queued: q.queued}
}

// Close returns the first error of the writer's if the queue is lossless, as
// nothing may then be lost.
func (q *queue) Close() error {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.changed.Broadcast()
	for before := q.Stats().Queued; ; {
		select {
		case <-q.done:
			if err := q.writer.close(); err != nil || !q.env.Lossless {
				return err
			}
			return q.err
		case <-time.After(closeTimeout):
		}
		if now := q.Stats().Queued; now < before || q.env.Lossless {
			before = now
			continue
		}
		q.mu.Lock()
		defer q.mu.Unlock()
		q.failed, q.queued, q.waiting = q.failed+q.queued, 0, nil
		return errors.New("nothing is reading it, so what was queued is lost")
	}
}
