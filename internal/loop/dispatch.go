package loop

import (
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/drop"
	"github.com/millrace-io/millrace/internal/packet"
)

// A Sink is one flow's handler on one tile.
type Sink struct {
	Handler func(*Batch)

	changed          bool
	total, published FlowCounters

	Name string
	// Source is where the handler's sends come from.
	Source netip.AddrPort
	// FlushInterval, if positive, is the time between its empty batches.
	FlushInterval time.Duration
	nextFlush     time.Duration
}

// SetSink directs a flow's packets to s, or to nothing if s is nil. Any goroutine
// may call it. A batch in progress may still reach the previous sink.
func (t *Tile) SetSink(flow uint16, s *Sink) { t.sinks[flow].Store(s) }

// Attach starts a sink's empty batches, if it is still set or is owed a last one
// for packets that came first. Call it through Do.
func (t *Tile) Attach(flow uint16, s *Sink) {
	if s.FlushInterval > 0 && (t.sinks[flow].Load() == s || s.total.Packets > 0) {
		s.nextFlush = t.now() + s.FlushInterval
		t.flushing = append(t.flushing, s)
	}
}

// Detach gives a sink its last empty batch, if it asked for such. Call it through Do.
func (t *Tile) Detach(s *Sink) {
	if i := slices.Index(t.flushing, s); i >= 0 {
		t.flushing = slices.Delete(t.flushing, i, i+1)
		t.flush(s)
	}
}

func (t *Tile) flushDue(now time.Duration) {
	for _, s := range t.flushing {
		if now >= s.nextFlush {
			s.nextFlush = now + s.FlushInterval
			t.flush(s)
		}
	}
}

func (t *Tile) flush(s *Sink) {
	t.batch.queue, t.batch.sink, t.batch.descs = noQueue{}, s, nil
	returned := false
	defer func() {
		if !returned {
			t.reportPanic(recover())
		}
	}()
	s.Handler(&t.batch)
	returned = true
}

// noQueue stands in for the queue of an empty batch.
type noQueue struct{ backend.Queue }

func (noQueue) Recycle()              {}
func (noQueue) UnixNano(uint64) int64 { return backend.NoTime }

// deliver hands the burst to the handlers of its flows.
func (t *Tile) deliver(q backend.Queue) {
	descs := t.burst.Descs[:t.burst.N]
	if t.burst.Mixed != 0 && !t.cfg.InOrder {
		descs = t.sorter.byFlow(descs)
	}
	t.batch.queue, t.batch.wallTime = q, 0
	for len(descs) > 0 {
		descs = t.deliverRuns(descs)
	}
	t.batch.descs = nil
}

// deliverRuns makes a batch of each run of one flow's packets. After a panic it
// returns those that are left. One deferred call serves the whole burst.
func (t *Tile) deliverRuns(descs []packet.Desc) (left []packet.Desc) {
	var first, end int
	var bytes uint64
	defer func() {
		if first == len(descs) {
			return
		}
		t.batch.sink.total.Packets -= uint64(end - first)
		t.batch.sink.total.Bytes -= bytes
		panicked := recover()
		if panicked == nil { // the goroutine is ending, and the rest goes with it
			end = len(descs)
		}
		t.counters.Drops[drop.HandlerPanic] += uint64(end - first)
		t.reportPanic(panicked)
		left = descs[end:]
	}()
	for ; first < len(descs); first = end {
		id := descs[first].Flow
		if end, bytes = len(descs), t.burst.Bytes; t.burst.Mixed != 0 {
			n, sum := first+1, uint64(descs[first].PayloadLen)
			for ; n < len(descs) && descs[n].Flow == id; n++ {
				sum += uint64(descs[n].PayloadLen)
			}
			end, bytes = n, sum
		}
		s := t.sinks[id%classify.MaxFlows].Load()
		if s == nil {
			t.counters.Drops[drop.NoFlow] += uint64(end - first)
			continue
		}
		s.total.Packets += uint64(end - first)
		s.total.Bytes += bytes
		if !s.changed {
			s.changed = true
			t.changed = append(t.changed, s)
		}
		t.batch.sink, t.batch.descs = s, descs[first:end:end]
		s.Handler(&t.batch)
	}
	return nil
}

func (t *Tile) reportPanic(panicked any) {
	if panicked == nil {
		panicked = "runtime.Goexit"
	}
	if now := t.now(); now >= t.nextPanicReport {
		t.nextPanicReport = now + time.Second
		err := fmt.Errorf("the handler of flow %q panicked: %v\n%s", t.batch.sink.Name, panicked, debug.Stack())
		t.cfg.Report(backend.Event{Kind: backend.HandlerPanic, Tile: t.cfg.ID, Err: err})
	}
}
