package engine

import (
	"cmp"
	"context"
	"errors"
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
	// NewHandler is called as the flow is added, once for each tile. State that it
	// makes for one handler needs no lock.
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
	source netip.AddrPort
	sinks  []*loop.Sink // by tile

	// These are set before the flow is handed out.
	id      uint16
	account *account

	closing atomic.Bool   // set under the engine's changing lock
	done    chan struct{} // closed once no handler of the flow will run again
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

// AddFlows is AddFlow for all of several flows, or none.
func (e *Engine) AddFlows(configs ...FlowConfig) (flows []*Flow, err error) {
	return e.Apply(context.Background(), Change{Add: configs})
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
	if err := e.checkRule(f.rule); err != nil {
		return nil, err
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

// checkRule says why a valid rule could never work on this engine's interfaces.
func (e *Engine) checkRule(r flow.Rule) error {
	if names := e.cfg.interfaces(); r.Interface != "" && !slices.Contains(names, r.Interface) {
		return invalid("%v: the engine's interfaces are %q; add %s to them, or leave out if=", r, names, r.Interface)
	}
	if len(e.devices) == 0 && r.AnyPort && r.Tunnel == flow.NoTunnel {
		return errEveryPort(r)
	}
	for _, d := range e.devices {
		if !appliesTo(r, d.name) {
			continue
		}
		if err := d.check(r); err != nil {
			return err
		}
	}
	return nil
}

func (f *Flow) entry() classify.Entry { return classify.Entry{Rule: f.rule, Flow: f.id} }

func rulesOf(flows []*Flow) []flow.Rule {
	rules := make([]flow.Rule, len(flows))
	for i, f := range flows {
		rules[i] = f.rule
	}
	return rules
}

func sinksOf(flows []*Flow, tile int) []*loop.Sink {
	sinks := make([]*loop.Sink, len(flows))
	for i, f := range flows {
		sinks[i] = f.sinks[tile]
	}
	return sinks
}

// setSinks directs the flows' packets to their handlers, or to none.
func (e *Engine) setSinks(flows []*Flow, on bool) {
	for id, t := range e.tiles {
		for _, f := range flows {
			if on {
				t.SetSink(f.id, f.sinks[id])
			} else {
				t.SetSink(f.id, nil)
			}
		}
	}
}

// Name returns the flow's name.
func (f *Flow) Name() string { return f.name }

// Rule returns the flow's rule.
func (f *Flow) Rule() flow.Rule { return f.rule }

// Stats returns the flow's counts, which it shares with any flows that it has
// replaced or that replace it. They are final once the last of those has closed.
func (f *Flow) Stats() FlowStats { return f.engine.flows.statsOf(f.account, f.engine.tiles) }

// Close gives the flow's traffic back to the kernel, delivers what the queues
// hold of it, and returns once no handler of it will be called again. It may be
// repeated. To close many flows, [Engine.Apply] is much faster.
//
// When a handler calls it, or the engine has not started, it does not wait, and what the
// queues hold is counted as dropped.
func (f *Flow) Close() error {
	e := f.engine
	t := transaction{engine: e, remove: []*Flow{f}}
	if err := t.run(context.Background()); errors.Is(err, ErrClosed) && !e.onTile() {
		<-e.done
	}
	return t.unsteerErr
}
