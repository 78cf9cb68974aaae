package daemon

import (
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/tile"
)

// A route is a rule that the engine is taking. The engine knows it only by the
// rule's text, so its name and outputs can change without a gap in its traffic.
type route struct {
	config Flow
	flow   *engine.Flow
	lanes  []lane // by tile
}

// A lane is a route's handler on one tile.
type lane struct {
	target atomic.Pointer[target]
	steps  atomic.Uint64 // odd while the tile is in the handler
	_      [48]byte      // a cache line for each tile
}

type target struct {
	handlers []tile.Handler
	tally    *tally
}

// A tally counts for a flow's name on one tile. The engine's own counts will
// not do: they follow the rule, and end with it.
type tally struct {
	packets, bytes atomic.Uint64
	_              [48]byte
}

type tallies []tally

func (ts tallies) sum() (packets, bytes uint64) {
	for i := range ts {
		packets, bytes = packets+ts[i].packets.Load(), bytes+ts[i].bytes.Load()
	}
	return packets, bytes
}

func (l *lane) handle(b *tile.Batch) {
	l.steps.Add(1)
	defer l.steps.Add(1)
	t := l.target.Load()
	for _, h := range t.handlers {
		h(b)
	}
	packets, bytes := b.Packets(), 0
	for i := range packets {
		bytes += len(packets[i].Payload())
	}
	t.tally.packets.Add(uint64(len(packets)))
	t.tally.bytes.Add(uint64(bytes))
}

// swap returns once the tile can no longer be using the earlier target. It takes
// no lock, so the tile never waits for it.
func (l *lane) swap(t *target) {
	l.target.Store(t)
	for seen := l.steps.Load(); seen%2 == 1 && l.steps.Load() == seen; {
		time.Sleep(100 * time.Microsecond)
	}
}

// point gives a route a flow's name and outputs, which must be open.
func (d *Daemon) point(r *route, f Flow) {
	name := f.Label()
	d.mu.Lock()
	if d.tallies[name] == nil {
		d.tallies[name] = make(tallies, len(r.lanes))
	}
	counts := d.tallies[name]
	d.mu.Unlock()
	for id := range r.lanes {
		t := &target{tally: &counts[id]}
		for _, spec := range f.Outputs {
			if h := d.outputs.inUse[spec].NewHandler(name, id); h != nil {
				t.handlers = append(t.handlers, h)
			}
		}
		r.lanes[id].swap(t)
	}
	r.config = f
}

// addTogether adds all of the flows, or none.
func (d *Daemon) addTogether(flows ...Flow) error {
	tiles := d.Engine.Info().Tiles
	routes, configs := make([]*route, len(flows)), make([]engine.FlowConfig, len(flows))
	for i, f := range flows {
		r := &route{lanes: make([]lane, tiles)}
		d.point(r, f)
		routes[i], configs[i] = r, engine.FlowConfig{Rule: f.Rule, NewHandler: func(id int) tile.Handler { return r.lanes[id].handle }}
	}
	added, err := d.Engine.AddFlows(configs...)
	for i, f := range added {
		routes[i].flow, d.routes[f.Rule()] = f, routes[i]
	}
	return err
}

// removeRoute returns once the route's packets are delivered, and no tile is in
// its handlers.
func (d *Daemon) removeRoute(r *route) error {
	delete(d.routes, r.config.Rule)
	return r.flow.Close()
}
