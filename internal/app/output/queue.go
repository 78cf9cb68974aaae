package output

import (
	"cmp"
	"errors"
	"math/bits"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

const (
	defaultQueueSize = 32 << 20
	// A lossless queue makes its handlers wait, so it gains nothing by length.
	losslessQueueSize = 1 << 20

	// closeTimeout is how long Close waits for a writer that makes no progress.
	closeTimeout = 5 * time.Second
	// quietTime is how long an output must lose nothing to be reported as working.
	quietTime = 30 * time.Second
)

// A selection has a bit for each packet of a batch.
type selection uint64

const _ = selection(1 << (backend.BurstSize - 1))

func all(b *tile.Batch) selection { return 1<<len(b.Packets()) - 1 }

func descsOf(b *tile.Batch) []packet.Desc { return mem.Cast[packet.Desc](b.Packets()) }

// A writer does an output's own work. It keeps a note N beside each packet's bytes.
type writer[N any] struct {
	// encode appends what it needs of a batch's packet i, or says why it cannot
	// take it. It runs on a tile, and adds at most maxFraming to the frame's size.
	encode func(c *chunk[N], b *tile.Batch, i int, flow *string) reason
	// write puts each of the chunk's records in the tally, and explains any loss.
	// Like close, it runs on the queue's goroutine.
	write         func(c *chunk[N], t *tally) error
	close         func() error
	commit, start func()
}

// A queue copies packets from tiles to a writer, so that a slow one holds no
// frames and stalls no tile. Its memory grows only when the writer falls behind.
type queue[N any] struct {
	writer    writer[N]
	reasons   []reason // those that it can report
	env       Env
	done      chan struct{}
	committed bool

	// These belong to the queue's goroutine, until done is closed.
	tally               tally
	firstLoss, closeErr error
	lastLoss            time.Time
	failing             bool

	mu             sync.Mutex
	work, room     sync.Cond
	waiting, free  []*chunk[N]
	unmade         int // chunks that it may still allocate
	closed, gaveUp bool
	queued         uint64
	total          tally
}

func newQueue[N any](w writer[N], size int64, env Env, reasons ...reason) *queue[N] {
	if env.Lossless {
		size = losslessQueueSize
	}
	q := &queue[N]{writer: w, reasons: append(reasons, queueFull, writeError), env: env, done: make(chan struct{})}
	q.unmade = int(cmp.Or(size, defaultQueueSize) / chunkSize)
	q.work.L, q.room.L = &q.mu, &q.mu
	return q
}

func (q *queue[N]) Commit() {
	if q.committed {
		return
	}
	q.committed = true
	q.writer.commit()
	go q.run()
}

func (q *queue[N]) NewHandler(flow string, _ int) tile.Handler {
	return func(b *tile.Batch) { q.add(b, all(b), &flow) }
}

func (q *queue[N]) add(b *tile.Batch, which selection, flow *string) {
	if which == 0 {
		return
	}
	defer q.work.Signal()
	q.mu.Lock()
	defer q.mu.Unlock()
	for descs := descsOf(b); which != 0; which &= which - 1 {
		i := bits.TrailingZeros64(uint64(which))
		c := q.chunkFor(len(descs[i].Head()) + len(descs[i].Tail()) + maxFraming)
		if c == nil {
			q.total[queueFull] += uint64(bits.OnesCount64(uint64(which)))
			return
		}
		if why := q.writer.encode(c, b, i, flow); why != sent {
			q.total[why]++
		} else {
			q.queued++
		}
	}
}

// chunkFor returns a waiting chunk with room for a record, or nil if the queue is full.
func (q *queue[N]) chunkFor(size int) *chunk[N] {
	for {
		if n := len(q.waiting); n > 0 && q.waiting[n-1].hasRoom(size) {
			return q.waiting[n-1]
		}
		switch n := len(q.free); {
		case n > 0:
			c := q.free[n-1]
			q.waiting, q.free = append(q.waiting, c), q.free[:n-1]
			return c
		case q.unmade > 0:
			q.unmade--
			q.free = append(q.free, newChunk[N]())
		case q.env.Lossless:
			q.work.Signal()
			q.room.Wait()
		default:
			return nil
		}
	}
}

func (q *queue[N]) run() {
	defer close(q.done)
	q.writer.start()
	for c := q.take(); c != nil; c = q.take() {
		if q.tally = (tally{}); c.len() > 0 {
			q.report(q.writer.write(c, &q.tally))
		}
		q.finish(c)
	}
	q.closeErr = q.writer.close()
}

// report logs when losses begin and end, but not each time if they come and go.
func (q *queue[N]) report(loss error) {
	switch {
	case loss != nil:
		q.firstLoss, q.lastLoss = cmp.Or(q.firstLoss, loss), time.Now()
		if !q.failing {
			q.failing = true
			q.env.Log.Error("the output is losing packets", zap.Error(loss))
		}
	case q.failing && time.Since(q.lastLoss) > quietTime:
		q.failing = false
		q.env.Log.Info("the output works again")
	}
}

func (q *queue[N]) take() *chunk[N] {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) == 0 {
		if q.closed {
			return nil
		}
		q.work.Wait()
	}
	c := q.waiting[0]
	q.waiting = append(q.waiting[:0], q.waiting[1:]...)
	return c
}

func (q *queue[N]) finish(c *chunk[N]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.gaveUp { // Close has counted them
		return
	}
	q.queued -= uint64(c.len())
	for why, n := range q.tally {
		q.total[why] += n
	}
	c.reset()
	q.free = append(q.free, c)
	q.room.Broadcast()
}

func (q *queue[N]) Stats() Stats {
	q.mu.Lock()
	total, queued := q.total, q.queued
	q.mu.Unlock()
	s := Stats{Sent: total[sent], Drops: map[string]uint64{}, Queued: queued}
	for _, why := range q.reasons {
		s.Drops[reasonNames[why]] = total[why]
	}
	return s
}

// Close returns the writer's first loss if the queue is lossless, as nothing
// may then be lost.
func (q *queue[N]) Close() error {
	if !q.committed {
		q.committed = true
		close(q.done)
		q.giveUpAt(q.Stats().Queued)
		return q.writer.close()
	}
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.work.Signal()
	for {
		before := q.Stats().Queued
		select {
		case <-q.done:
			if q.env.Lossless {
				return cmp.Or(q.firstLoss, q.closeErr)
			}
			return q.closeErr
		case <-time.After(closeTimeout):
		}
		if !q.env.Lossless && q.giveUpAt(before) {
			return errors.New("nothing is reading it, so what was queued is lost")
		}
	}
}

func (q *queue[N]) giveUpAt(queued uint64) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.queued == queued {
		q.total[writeError] += queued
		q.queued, q.waiting, q.gaveUp = 0, nil, true
	}
	return q.gaveUp
}
