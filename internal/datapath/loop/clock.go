package loop

import (
	"time"

	"github.com/millrace-io/millrace/internal/hw/ticks"
)

// A stopwatch times each turn of the loop in ticks. The clock, which costs as
// much as a dozen packets, is read only every few microseconds, and the time
// since its last reading is shared out by those ticks.
type stopwatch struct {
	brief, last, total, busy uint64

	wasBusy bool // the last timed turn was
	untimed int  // packets taken since then
}

func (t *Tile) now() time.Duration { return time.Since(t.epoch) }

// resetClock leaves the time since the last turn out of the counters.
func (t *Tile) resetClock() {
	t.lastPoll, t.watch = t.now(), stopwatch{brief: ticks.Brief(), last: ticks.Now()}
}

// fewestTimed: even the ticks cost a third of a turn that takes one packet. So while
// a tile stays busy, its turns are timed as one until they have taken this many.
// No gap is then reported longer than one burst of those packets would have made it.
const fewestTimed = 16

// timesLater reports whether a turn can be timed with those that follow.
func (w *stopwatch) timesLater(taken int) bool {
	w.untimed += taken
	return taken > 0 && w.wasBusy && w.untimed < fewestTimed
}

// endTurn reports whether it has moved lastPoll on.
func (t *Tile) endTurn() bool {
	w, now := &t.watch, ticks.Now()
	w.wasBusy = w.untimed > 0
	w.untimed = 0
	turn := min(now-w.last, 1<<48) // a counter that went back must not wrap the sums
	w.last = now
	w.total += turn
	if w.wasBusy {
		w.busy += turn
	}
	if w.total <= w.brief {
		return false
	}
	before := t.lastPoll
	t.lastPoll = t.now()
	perTick := float64(t.lastPoll-before) / float64(w.total)
	t.counters.Busy += time.Duration(perTick * float64(w.busy))
	t.counters.longestGap = max(t.counters.longestGap, time.Duration(perTick*float64(turn))) // a long turn is always the last
	w.total, w.busy = 0, 0
	return true
}
