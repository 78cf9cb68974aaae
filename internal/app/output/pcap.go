package output

import (
	"math"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// A recorder writes pcapng. Tiles build the blocks; checksums wait for the
// queue's goroutine.
type recorder struct {
	spec Spec
	log  *zap.Logger

	mu     sync.Mutex // against the timer
	file   *recording
	timer  *time.Timer
	closed bool
}

type blockNote struct{ madeUp bool }

func openPcap(s Spec, env Env) (_ Output, err error) {
	r := &recorder{spec: s, log: env.Log}
	switch {
	case s.File == "-":
		r.file = &recording{out: env.Stdout}
	case s.rotates():
		r.file, err = seriesOf(s.File).create(time.Now())
	default:
		r.file, err = createRecording(s.File, s.overwrite)
	}
	if err != nil {
		return nil, err
	}
	// Each write tries again, so the daemon can start on a full disk.
	if err := r.file.begin(); err != nil {
		r.log.Error("the recording cannot begin", zap.Error(err))
	} else {
		r.prune()
	}
	if s.rotateTime != 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.timer = time.AfterFunc(r.untilRotation(), r.onTimer)
	}
	return newQueue(writer[blockNote]{r.encode, r.write, r.close}, s.queueSize, env, diskFull), nil
}

func (r *recorder) encode(c *chunk[blockNote], b *tile.Batch, i int, _ *string) reason {
	d, at := &descsOf(b)[i], b.Time(&b.Packets()[i]).UnixNano()
	if r.spec.decap && d.Encap != packet.Plain {
		c.data = appendCarried(c.data, at, d.Bytes())
	} else {
		c.data = appendBlock(c.data, at, d.Head(), d.Tail())
	}
	c.commit(blockNote{madeUp: d.Flags&packet.ViaKernel != 0 && d.Encap == packet.Plain})
	return sent
}

func (r *recorder) write(c *chunk[blockNote], t *tally) (err error) {
	for i, note := range c.notes {
		if frame := frameOf(c.bytes(i, i+1)); note.madeUp {
			completeHeaders(frame)
		} else {
			finishChecksum(frame)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	next := 0
	for next < c.len() && err == nil {
		end := c.fit(next, r.room())
		if end == next && r.file.size > int64(len(pcapngHeader)) {
			err = r.rotate()
			continue
		}
		next, err = r.file.append(c, next, max(end, next+1)) // a file holds at least one packet
	}
	t.add(sent, next)
	t.add(failure(err), c.len()-next)
	return err
}

func (r *recorder) room() int64 {
	if r.spec.rotateSize == 0 {
		return math.MaxInt64
	}
	return r.spec.rotateSize - max(r.file.size, int64(len(pcapngHeader)))
}

// rotate moves to a new file. If that cannot begin it keeps the old one, so that
// a full disk does not trade recordings for empty files.
func (r *recorder) rotate() error {
	next, err := seriesOf(r.spec.File).create(time.Now())
	if err != nil {
		return err
	}
	if err := next.begin(); err != nil {
		next.discard()
		return err
	}
	if r.file.size == 0 {
		r.file.discard()
	} else if err := r.file.close(); err != nil {
		r.log.Error("the last file may be incomplete", zap.Error(err))
	}
	r.file = next
	r.prune()
	return nil
}

func (r *recorder) prune() {
	if r.spec.keep == 0 {
		return
	}
	if err := seriesOf(r.spec.File).prune(r.spec.keep); err != nil {
		r.log.Error("old files cannot be deleted", zap.Error(err))
	}
}

// untilRotation counts to the next multiple of the period, in UTC.
func (r *recorder) untilRotation() time.Duration {
	return time.Until(time.Now().Truncate(r.spec.rotateTime).Add(r.spec.rotateTime))
}

func (r *recorder) onTimer() {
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

func (r *recorder) close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed = true; r.timer != nil {
		r.timer.Stop()
	}
	return r.file.close()
}
