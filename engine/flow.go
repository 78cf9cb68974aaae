package engine

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/tile"
)

const maxFlowName = 256

// FlowConfig describes a flow.
type FlowConfig struct {
	// Name labels the flow's statistics: up to 256 bytes of UTF-8, and unique
	// in the engine. It defaults to the rule's text.
	Name string
	Rule flow.Rule
	// NewHandler is called by AddFlow, once for each tile. State that it makes
	// for one handler needs no lock.
	NewHandler func(tileID int) tile.Handler
	// FlushInterval, if positive, also gives each handler an empty batch that
	// often (to the millisecond), and once more when the flow closes.
	FlushInterval time.Duration
}

// A Flow is a rule and its handlers. Its methods are safe for concurrent use.
type Flow struct {
	engine *Engine
	name   string
	rule   flow.Rule
	id     uint16
	sinks  []*loop.Sink // by tile

	source netip.AddrPort

	closing atomic.Bool // set under the engine's lock
	done    chan struct{}
}

// AddFlow starts taking a rule's traffic, before or during Run; until Run it
// waits in the queues. A rule that overlaps another flow's is refused. An engine
// has at most 16384 flows.
//
// Packets with the same addresses and ports reach one tile, in order, unless
// some are fragmented.
func (e *Engine) AddFlow(cfg FlowConfig) (*Flow, error) {
	flows, err := e.AddFlows(cfg)
	if err != nil {
		return nil, err
	}
	return flows[0], nil
}

// AddFlows is AddFlow for all of several flows, or none. Each call goes over all
// the engine's rules, so it is much faster to add thousands in one.
func (e *Engine) AddFlows(configs ...FlowConfig) (flows []*Flow, err error) {
	flows = make([]*Flow, len(configs))
	for i, cfg := range configs {
		if flows[i], err = e.newFlow(cfg); err != nil {
			return nil, err
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.install(flows...); err != nil {
		return nil, err
	}
	return flows, nil
}

func (e *Engine) newFlow(cfg FlowConfig) (*Flow, error) {
	f := &Flow{engine: e, name: cmp.Or(cfg.Name, cfg.Rule.String()), rule: cfg.Rule, source: sourceOf(cfg.Rule), done: make(chan struct{})}
	if err := cfg.Rule.Validate(); err != nil {
		return nil, invalid("flow %q: %v", f.name, err)
	}
	if len(f.name) > maxFlowName || !utf8.ValidString(f.name) {
		return nil, invalid("the name of flow %v must be at most %d bytes of UTF-8", f.rule, maxFlowName)
	}
	if cfg.NewHandler == nil {
		return nil, invalid("flow %q has no NewHandler", f.name)
	}
	for id := range e.tiles {
		handle := cfg.NewHandler(id)
		if handle == nil {
			return nil, invalid("the NewHandler of flow %q returned nil for tile %d", f.name, id)
		}
		f.sinks = append(f.sinks, &loop.Sink{
			Name: f.name, Source: f.source, FlushInterval: cfg.FlushInterval, Handler: loop.HandlerOf(handle),
		})
	}
	return f, nil
}

// install tells the tiles of flows before the device steers any of their packets.
func (e *Engine) install(flows ...*Flow) (err error) {
	if e.state >= closing {
		return ErrClosed
	}
	for i, f := range flows {
		if err := e.admit(f); err != nil {
			if i > 0 {
				e.withdraw(flows[:i]...)
			}
			return err
		}
		e.flowIDs[f.id], e.flows = true, append(e.flows, f)
		f.setSinks(true)
	}
	e.publishRules()
	if err = e.steerFlows(); err == nil {
		e.onEachTile(func(id int, t *loop.Tile) {
			for _, f := range flows {
				t.Attach(f.id, f.sinks[id])
			}
		})
		return nil
	}
	for _, f := range flows {
		f.closing.Store(true)
	}
	if len(flows) == 1 {
		err = fmt.Errorf("flow %q: %w", flows[0].name, err)
	}
	err = errors.Join(err, e.steerFlows())
	e.withdraw(flows...)
	return err
}

func (e *Engine) admit(f *Flow) error {
	for _, other := range e.flows {
		if other.rule.Overlaps(f.rule) {
			return invalid("%v overlaps %v of flow %q; a packet can belong to only one flow, so narrow one of the rules", f.rule, other.rule, other.name)
		}
		if other.name == f.name {
			return invalid("two flows are named %q; rename one", f.name)
		}
	}
	if e.scope != nil && e.scope.VLAN != 0 && f.rule.VLAN != 0 && f.rule.VLAN != e.scope.VLAN {
		return invalid("%v cannot match on %s, which is VLAN %d; name the interface under it", f.rule, e.cfg.Interface, e.scope.VLAN)
	}
	id := slices.Index(e.flowIDs[:], false)
	if id < 0 {
		return invalid("an engine has at most %d flows", classify.MaxFlows)
	}
	f.id = uint16(id)
	return nil
}

func (f *Flow) setSinks(on bool) {
	for id, t := range f.engine.tiles {
		if on {
			t.SetSink(f.id, f.sinks[id])
		} else {
			t.SetSink(f.id, nil)
		}
	}
}

// Name returns the flow's name.
func (f *Flow) Name() string { return f.name }

// Rule returns the flow's rule.
func (f *Flow) Rule() flow.Rule { return f.rule }

// Close gives the flow's traffic back to the kernel, delivers what the queues
// hold of it, and returns once no handler of it will be called again. It may be
// repeated.
//
// When a handler calls it, or the engine has not started, it does not wait, and what the
// queues hold is counted as dropped.
func (f *Flow) Close() error {
	e := f.engine
	e.mu.Lock()
	mayWait, first := e.state != opened && !e.onTile(), !f.closing.Load() && e.state < closing
	var err error
	if first {
		f.closing.Store(true)
		if err = e.steerFlows(); !mayWait {
			e.withdraw(f)
		}
	}
	e.mu.Unlock()
	if !mayWait {
		return err
	}
	if first {
		awaitSettling()
		e.syncTiles(func(id int, t *loop.Tile) {
			t.Drain()
			t.SetSink(f.id, nil)
			t.Detach(f.sinks[id])
			t.DrainSends() // while the flow still has its socket to send from
		})
		e.mu.Lock()
		if e.state < closing {
			e.withdraw(f)
		}
		e.mu.Unlock()
	}
	select {
	case <-f.done:
	case <-e.done:
	}
	return err
}

// withdraw forgets flows that are no longer steered. Their numbers stay taken
// until no tile can be holding a packet that bears one.
func (e *Engine) withdraw(flows ...*Flow) {
	gone := make(map[*Flow]bool, len(flows))
	for _, f := range flows {
		gone[f] = true
		f.setSinks(false)
	}
	e.flows = slices.DeleteFunc(e.flows, func(f *Flow) bool { return gone[f] })
	e.publishRules()
	e.retireUnused()
	finish := func() {
		for _, f := range flows {
			e.flowIDs[f.id] = false
			close(f.done)
		}
	}
	if e.state == opened {
		finish()
		return
	}
	detached := e.onEachTile(func(id int, t *loop.Tile) {
		for _, f := range flows {
			t.Detach(f.sinks[id])
		}
	})
	go func() {
		await(detached)
		e.mu.Lock()
		defer e.mu.Unlock()
		finish()
	}()
}
