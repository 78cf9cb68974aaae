package loop

import (
	"fmt"
	"net/netip"
	"runtime/debug"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/drop"
	"github.com/millrace-io/millrace/internal/packet"
)

// A Sink is one flow's handler on one tile.
type Sink struct {
	Handler func(*Batch)

	// Its share of the burst being delivered.
	first, count uint8
	changed      bool
	burstBytes   uint32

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

// Attach starts a sink's empty batches, if it is still set. Call it through Do.
func (t *Tile) Attach(flow uint16, s *Sink) {
	if s.FlushInterval > 0 && t.sinks[flow].Load() == s {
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
	s.first, s.count, s.burstBytes = 0, 0, 0
	t.batch.queue, t.groups = noQueue{}, append(t.groups[:0], s)
	t.callHandlers(nil)
}

// noQueue stands in for the queue of an empty batch.
type noQueue struct{ backend.Queue }

func (noQueue) Recycle()              {}
func (noQueue) UnixNano(uint64) int64 { return 0 }

// deliver hands the burst to the handlers of its flows.
func (t *Tile) deliver(q backend.Queue) {
	b := &t.burst
	descs := b.Descs[:b.N]
	t.batch.queue, t.batch.wallTime, t.groups = q, 0, t.groups[:0]
	switch {
	case b.N == 0:
	case b.Mixed == 0:
		t.deliverRun(descs, uint32(b.Bytes))
	case t.cfg.InOrder:
		for len(descs) > 0 {
			n, bytes := 0, uint32(0)
			for ; n < len(descs) && descs[n].Flow == descs[0].Flow; n++ {
				bytes += uint32(descs[n].PayloadLen)
			}
			t.deliverRun(descs[:n], bytes)
			descs = descs[n:]
		}
	default:
		for descs = t.group(descs); len(t.groups) > 0; {
			t.callHandlers(descs)
		}
	}
}

// deliverRun delivers packets that are all of one flow.
func (t *Tile) deliverRun(descs []packet.Desc, bytes uint32) {
	s := t.sinks[descs[0].Flow].Load()
	if s == nil {
		t.counters.Drops[drop.NoFlow] += uint64(len(descs))
		return
	}
	s.first, s.count, s.burstBytes = 0, uint8(len(descs)), bytes
	t.groups = append(t.groups, s)
	t.callHandlers(descs)
}

// group sorts a burst by flow, keeping the order within each, by counting.
func (t *Tile) group(descs []packet.Desc) []packet.Desc {
	var sinkOf [backend.BurstSize]*Sink
	for i := range descs {
		s := t.sinks[descs[i].Flow].Load()
		if s == nil {
			t.counters.Drops[drop.NoFlow]++
			continue
		}
		if s.count == 0 {
			s.first, s.burstBytes = uint8(i), 0
			t.groups = append(t.groups, s)
		}
		s.count++
		s.burstBytes += uint32(descs[i].PayloadLen)
		sinkOf[i] = s
	}
	if len(t.groups) == len(descs) {
		return descs
	}
	var end uint8
	for _, s := range t.groups {
		end += s.count
		s.first = end
	}
	for i := len(descs) - 1; i >= 0; i-- {
		if s := sinkOf[i]; s != nil {
			s.first--
			t.sorted[s.first] = descs[i]
		}
	}
	return t.sorted[:end]
}

// callHandlers works through t.groups, and leaves there those after a handler
// that panicked. One deferred call serves the whole burst.
func (t *Tile) callHandlers(descs []packet.Desc) {
	t.batch.group = 0
	defer func() {
		if t.batch.group < len(t.groups) {
			t.abandon(t.batch.group, recover())
		}
	}()
	for _, s := range t.groups {
		t.batch.descs = descs[s.first : s.first+s.count : s.first+s.count]
		s.Handler(&t.batch)
		s.total.Packets += uint64(s.count)
		s.total.Bytes += uint64(s.burstBytes)
		if s.count = 0; !s.changed {
			s.changed = true
			t.changed = append(t.changed, s)
		}
		t.batch.group++
	}
	t.batch.descs, t.groups = nil, t.groups[:0]
}

// abandon counts the batch of a handler that did not return. If it ended the
// goroutine instead of panicking, the rest of the burst goes with it.
func (t *Tile) abandon(group int, panicked any) {
	name, end := t.groups[group].Name, group+1
	if panicked == nil {
		panicked, end = "runtime.Goexit", len(t.groups)
	}
	for _, s := range t.groups[group:end] {
		t.counters.Drops[drop.HandlerPanic] += uint64(s.count)
		s.count = 0
	}
	t.batch.descs, t.groups = nil, slices.Delete(t.groups, 0, end)
	if now := t.now(); now >= t.nextPanicReport {
		t.nextPanicReport = now + time.Second
		err := fmt.Errorf("the handler of flow %q panicked: %v\n%s", name, panicked, debug.Stack())
		t.cfg.Report(backend.Event{Kind: backend.HandlerPanic, Tile: t.cfg.ID, Err: err})
	}
}
