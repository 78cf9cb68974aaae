package engine

import (
	"context"
	"fmt"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/loop"
)

// A Change is flows to add and to remove together.
//
// To replace a flow, remove it and add another under its name: the new flow
// carries on its counts. New rules may overlap those that are removed.
type Change struct {
	Add    []FlowConfig
	Remove []*Flow
}

// Apply makes all of a change, or none of it, and returns the flows that it added.
// Traffic that both the old and the new rules cover has no gap. The cost follows
// the size of the change, not the number of flows that stay.
//
// Removing is as by [Flow.Close], and passes over flows that have closed. If ctx
// ends or the engine closes before the new rules are in force, Apply undoes its
// work and says so. If a device refuses a rule part of the way through, a new
// handler may have got packets that no old flow wanted.
func (e *Engine) Apply(ctx context.Context, c Change) ([]*Flow, error) {
	t := transaction{engine: e, add: make([]*Flow, len(c.Add)), remove: c.Remove}
	if slices.ContainsFunc(c.Remove, func(f *Flow) bool { return f == nil || f.engine != e }) {
		return nil, invalid("a flow to remove is nil, or is another engine's")
	}
	for i, cfg := range c.Add {
		var err error
		if t.add[i], err = e.newFlow(cfg); err != nil {
			return nil, err
		}
	}
	if err := t.run(ctx); err != nil {
		return nil, err
	}
	return slices.Clone(t.add), nil // the tiles may still be reading ours
}

// A transaction is a Change on its way. All that can fail comes before the commit:
//
//	plan     check names and overlaps, and build the new tables
//	prepare  take the ports, then steer the new rules beside the old ones
//	commit   switch the tables and the handlers, and stop steering the old rules
//	drain    let the old handlers have what waits in the queues, without the lock
//	release  give back the old ports and, once no tile can hold them, the old numbers
type transaction struct {
	engine      *Engine
	add, remove []*Flow

	// leaving is remove, less repeats and flows that were closing already.
	leaving []*Flow
	// A new flow with the very rules of one that leaves takes over its number, and
	// no table or device need change. The rest are arriving and departing.
	arriving, departing []*Flow
	tables              tableSet
	unsteer             []flow.Rule // what devices must stop steering

	unsteerErr error
}

func (t *transaction) run(ctx context.Context) error {
	e := t.engine
	if err := e.lock(ctx); err != nil {
		return err
	}
	mayWait := e.currentState() == running && !e.onTile()
	err := t.plan()
	if err == nil {
		err = t.prepare(ctx)
	}
	if err != nil {
		e.unlock()
		return err
	}
	t.commit()
	if mayWait && len(t.departing) > 0 {
		t.drain()
	} else {
		e.rules.publish()
		e.retire(t.leaving, t.departing)
		e.unlock()
	}
	if mayWait {
		for _, f := range t.remove {
			e.await([]<-chan struct{}{f.done})
		}
	}
	return nil
}

func (t *transaction) plan() (err error) {
	e := t.engine
	vacated := make(map[flow.Rule]*Flow, len(t.remove))
	for _, f := range t.remove {
		if !f.closing.Load() && vacated[f.Rule()] != f {
			vacated[f.Rule()] = f
			t.leaving = append(t.leaving, f)
		}
	}
	for _, f := range t.add {
		if old := vacated[f.Rule()]; old != nil && slices.Equal(old.rules, f.rules) {
			f.id = old.id
			delete(vacated, f.Rule())
		} else {
			t.arriving = append(t.arriving, f)
		}
	}
	for _, f := range t.leaving {
		if vacated[f.Rule()] == f {
			t.departing = append(t.departing, f)
		}
	}
	if err := e.flows.number(t.arriving); err != nil {
		return err
	}
	t.tables, err = e.rules.edited(t.arriving, t.departing, e.flows.nameOf)
	if err == nil {
		err = e.flows.checkNames(t.add, t.leaving)
	}
	if err != nil {
		e.flows.free(t.arriving)
	}
	return err
}

// prepare tells the tiles of the new flows before a device steers any of their packets.
func (t *transaction) prepare(ctx context.Context) error {
	e := t.engine
	arriving, departing := rulesOf(t.arriving), rulesOf(t.departing)
	defer e.noteSocketWarnings()
	if err := e.addTo(ctx, e.holding(arriving)); err != nil {
		e.flows.free(t.arriving)
		return t.blame(err)
	}
	e.setSinks(t.arriving, true)
	if len(arriving) > 0 {
		removeFallback := e.rules.addFallback(t.tables)
		e.rules.publish()
		removeFallback()
	}
	var steer []flow.Rule // may be exceptions whose cover is going
	steer, t.unsteer = e.rules.union.change(arriving, departing)
	err := e.addTo(ctx, e.steering(arriving, steer))
	if err != nil {
		e.rules.union.change(departing, arriving)
		e.rules.publish()
		e.retire(t.arriving, t.arriving)
	}
	return t.blame(err)
}

func (t *transaction) blame(err error) error {
	if err != nil && len(t.arriving) == 1 {
		return fmt.Errorf("flow %q: %w", t.arriving[0].name, err)
	}
	return err
}

// commit leaves it to the caller to publish the tables.
func (t *transaction) commit() {
	e := t.engine
	for _, f := range t.leaving {
		f.closing.Store(true)
	}
	e.rules.commit(t.tables, t.add, t.leaving)
	e.flows.apply(t.add, t.leaving)
	e.setSinks(t.add, true)
	if slices.ContainsFunc(t.add, (*Flow).flushes) {
		e.onEachTile(func(id int, tile *loop.Tile) {
			for _, f := range t.add {
				tile.Attach(f.id, f.sinks[id])
			}
		})
	}
	t.unsteerErr = removeFrom(e.steering(rulesOf(t.departing), t.unsteer))
	if t.unsteerErr != nil {
		err := fmt.Errorf("a removed rule's traffic may not be back with the kernel: %w", t.unsteerErr)
		e.events.report(backend.Event{Kind: backend.SteeringStale, Tile: -1, Err: err})
	}
}

func (f *Flow) flushes() bool { return f.sinks[0].FlushInterval > 0 }

// drain is called with the changing lock, and returns without it.
func (t *transaction) drain() {
	e := t.engine
	removeFallback := e.rules.addFallback(e.rules.tablesOf(t.departing))
	e.rules.publish()
	e.unlock()

	awaitSettling()
	e.await(e.onEachTile(func(id int, tile *loop.Tile) {
		tile.Drain()
		for _, f := range t.departing {
			tile.SetSink(f.id, nil)
		}
		tile.Detach(sinksOf(t.departing, id))
		tile.DrainSends() // while the flows still have their sockets to send from
	}))

	if e.lock(context.Background()) != nil {
		return // closing frees everything
	}
	defer e.unlock()
	removeFallback()
	e.rules.publish()
	e.retire(t.leaving, t.departing)
}

// retire ends flows that no table names and no device steers. Those that have
// not passed on their rules also give back their ports and numbers. The caller
// holds the changing lock.
func (e *Engine) retire(flows, withRules []*Flow) {
	if len(flows) == 0 {
		return
	}
	e.setSinks(withRules, false)
	_ = removeFrom(e.holding(rulesOf(withRules))) // these stages cannot fail to remove
	finish := func() {
		e.flows.retire(flows, e.tiles)
		e.flows.free(withRules)
		for _, f := range flows {
			close(f.done)
		}
	}
	if e.currentState() == opened {
		finish()
		return
	}
	// A tile may be in the middle of a batch, or of a burst that an older table classified.
	detached := e.onEachTile(func(id int, t *loop.Tile) {
		t.Detach(sinksOf(flows, id))
		t.Publish()
	})
	go func() {
		e.await(detached)
		finish()
	}()
}
