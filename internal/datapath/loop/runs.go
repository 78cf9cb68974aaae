package loop

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A run is neighbouring packets of one flow. With many flows it is mostly one packet.
type run struct {
	sink          *Sink // that has counted it
	bytes         uint32
	flow          uint16
	first, length uint8
}

// deliverRuns makes a batch of each run.
func (t *Tile) deliverRuns(descs []packet.Desc) {
	var room [backend.BurstSize]run
	for runs := t.countRuns(descs, &room); len(runs) > 0; {
		runs = t.callRuns(runs)
	}
}

// countRuns counts all the runs, and loads their handlers' closures. With many flows
// those have left the cache. Here the misses overlap, as they cannot between handlers.
func (t *Tile) countRuns(descs []packet.Desc, runs *[backend.BurstSize]run) []run {
	var code uintptr
	n := 0
	for end := 0; end < len(descs); {
		first := end
		id, bytes := descs[first].Flow, uint32(descs[first].PayloadLen)
		for end++; end < len(descs) && descs[end].Flow == id; end++ {
			bytes += uint32(descs[end].PayloadLen)
		}
		s := t.sinks[id%classify.MaxFlows].Load()
		if s == nil {
			t.counters.Drops[drop.NoFlow] += uint64(end - first)
			continue
		}
		t.count(s, end-first, uint64(bytes))
		if closure := mem.As[*uintptr](&s.Handler); closure != nil {
			code ^= *closure
		}
		r := &runs[n] // field by field, as copying a fresh literal stalls
		r.sink, r.bytes, r.flow = s, bytes, id
		r.first, r.length = uint8(first), uint8(end-first)
		n++
	}
	t.warmed = code
	return runs[:n]
}

// callRuns calls the handlers. After a panic it returns the runs that are left. One
// deferred call serves them all.
func (t *Tile) callRuns(runs []run) (left []run) {
	called := 0
	defer func() {
		if called >= 0 {
			left = runs[called:]
			t.abortRun(recover(), left)
		}
	}()
	for i := range runs {
		r := &runs[i]
		s := t.sinks[r.flow%classify.MaxFlows].Load()
		if s != r.sink && !t.recount(r, s) {
			continue
		}
		called = i + 1
		t.batch.set(s, t.burst.Descs[r.first:][:r.length:r.length], uint64(r.bytes))
		s.Handler(&t.batch)
	}
	called = -1
	return nil
}

// recount moves a run to the sink that its flow has now, and reports whether there is one.
func (t *Tile) recount(r *run, s *Sink) bool {
	r.sink.uncount(int(r.length), uint64(r.bytes))
	if s == nil {
		t.counters.Drops[drop.NoFlow] += uint64(r.length)
		return false
	}
	t.count(s, int(r.length), uint64(r.bytes))
	return true
}

func (t *Tile) abortRun(panicked any, left []run) {
	later := 0
	if panicked == nil { // the goroutine is ending, so they will not be delivered
		for _, r := range left {
			r.sink.uncount(int(r.length), uint64(r.bytes))
			later += int(r.length)
		}
	}
	t.abort(panicked, later)
}
