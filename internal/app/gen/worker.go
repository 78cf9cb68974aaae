package gen

import (
	"fmt"
	"time"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/tile"
)

// stallLimit is how long a ring may stay full, or missing, before a run fails.
const stallLimit = 5 * time.Second

var errStalled = fmt.Errorf("the device has sent nothing for %v; check its link", stallLimit)

// A clock is monotonic. Its zero is a known Unix time.
type clock struct {
	now      func() time.Duration
	unixNano int64
}

func newClock() clock {
	zero := time.Now()
	return clock{func() time.Duration { return time.Since(zero) }, zero.UnixNano()}
}

// A worker is the generator's part on one tile, and belongs to that tile.
type worker struct {
	tile  *loop.Tile
	clock clock
	writer

	// These are of the present run.
	pacer              pacer
	made, quota        uint64
	deadline, progress time.Duration
	ended              chan<- error // nil between runs

	recorder   stamp.Recorder
	runStart   time.Duration
	roundTrips histogram
}

// Produce implements [loop.Producer].
func (w *worker) Produce(s *send.Sender) (idle time.Duration) {
	if w.ended == nil {
		return time.Hour
	}
	now := w.clock.now()
	if w.made == w.quota || now >= w.deadline {
		w.end(nil)
		return 0
	}
	due, wait := w.pacer.due(now, w.made)
	if due == 0 {
		w.progress = now + wait
		return min(wait, w.deadline-now)
	}
	n := w.write(s, int(min(due, w.quota-w.made, batchSize)), w.clock.unixNano+int64(now))
	w.made += uint64(n)
	if n > 0 {
		w.progress = now
	} else if now-w.progress > stallLimit {
		w.end(errStalled)
	}
	return 0
}

func (w *worker) end(err error) {
	w.ended <- err
	w.ended = nil
}

// receive times the replies to the present run.
func (w *worker) receive(b *tile.Batch) {
	now, packets := w.clock.now(), b.Packets()
	for i := range packets {
		s, fresh := w.recorder.Record(packets[i].Payload())
		if age := s.Age(w.clock.unixNano + int64(now)); fresh && age <= now-w.runStart {
			w.roundTrips.add(age)
		}
	}
	w.recorder.Done()
}
