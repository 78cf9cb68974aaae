package pcap

import (
	"math"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/queue"
)

// A rotatingRecorder writes a series of files.
type rotatingRecorder struct {
	encoder
	series series
	config *config
	log    *zap.Logger

	mu      sync.Mutex // against the timer
	current recording  // its File is nil until one has begun
	timer   *time.Timer
	closed  bool
}

// Commit begins the first file. Each write tries again, so the daemon can start
// on a full disk.
func (r *rotatingRecorder) Commit() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.rotate(); err != nil {
		r.log.Error("the recording cannot begin", zap.Error(err))
	}
	if r.config.rotateTime != 0 {
		r.timer = time.AfterFunc(r.untilRotation(), r.onTimer)
	}
}

func (*rotatingRecorder) Start() {}

func (r *rotatingRecorder) Write(c *queue.Chunk[blockNote], counts *queue.Counts) error {
	finishBlocks(c)
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	next := 0
	for next < c.Len() && err == nil {
		next, err = r.writeSome(c, next)
	}
	counts.Add(queue.Sent, next)
	counts.Add(queue.FileFailure(err), c.Len()-next)
	return err
}

// writeSome writes the blocks that fit in the current file, or begins the next.
func (r *rotatingRecorder) writeSome(c *queue.Chunk[blockNote], first int) (next int, err error) {
	if r.current.File == nil {
		return first, r.rotate()
	}
	wasEmpty := !r.current.hasPackets()
	end := c.Fit(first, r.room())
	if end == first && !wasEmpty {
		return first, r.rotate()
	}
	next, err = r.current.append(c, first, max(end, first+1)) // a file holds at least one packet
	if wasEmpty && next > first {
		r.prune()
	}
	return next, err
}

func (r *rotatingRecorder) room() int64 {
	if r.config.rotateSize == 0 {
		return math.MaxInt64
	}
	return r.config.rotateSize - r.current.Size()
}

// rotate moves to a new file. If that cannot begin, it stays in the old one.
func (r *rotatingRecorder) rotate() error {
	next, err := r.series.create(time.Now())
	if err != nil {
		return err
	}
	if err := next.begin(); err != nil {
		next.Discard()
		return err
	}
	if err := r.closeFile(); err != nil {
		r.log.Error("the last file may be incomplete", zap.Error(err))
	}
	r.current = next
	r.prune()
	return nil
}

func (r *rotatingRecorder) prune() {
	if r.config.keep == 0 {
		return
	}
	if err := r.series.prune(r.config.keep); err != nil {
		r.log.Error("old files cannot be deleted", zap.Error(err))
	}
}

// untilRotation counts to the next multiple of the interval, in UTC.
func (r *rotatingRecorder) untilRotation() time.Duration {
	return time.Until(time.Now().Truncate(r.config.rotateTime).Add(r.config.rotateTime))
}

func (r *rotatingRecorder) onTimer() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	if err := r.rotate(); err != nil {
		r.log.Error("no new file can begin, so the recording stays in the last one", zap.Error(err))
	}
	r.timer.Reset(r.untilRotation())
}

func (r *rotatingRecorder) closeFile() error {
	if r.current.File == nil {
		return nil
	}
	return r.current.Close()
}

func (r *rotatingRecorder) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.timer != nil {
		r.timer.Stop()
	}
	return r.closeFile()
}
