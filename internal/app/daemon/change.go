package daemon

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/tile"
)

// A runningFlow is a flow that the engine has.
type runningFlow struct {
	Flow
	handle *engine.Flow
}

// A change takes the daemon from one set of flows to another, at start or on a
// reload. It is a transaction in two steps: apply does all that can fail, and
// commit does all that cannot be undone.
type change struct {
	flows   []Flow         // all that are in force afterwards
	added   []Flow         // those of them that are new or different
	removed []*engine.Flow // those that are gone or different
	handles []*engine.Flow // of the added ones, once the engine has them
}

// diff leaves out the flows whose name, rules and outputs stay the same.
func (d *Daemon) diff(flows []Flow) *change {
	c := &change{flows: flows}
	unchanged := make(map[string]bool, len(flows))
	for _, f := range flows {
		name := f.Label()
		old, exists := d.running[name]
		if exists && slices.Equal(old.AllRules(), f.AllRules()) && slices.Equal(old.Outputs, f.Outputs) {
			unchanged[name] = true
		} else {
			c.added = append(c.added, f)
		}
	}
	for _, f := range d.flows {
		if name := f.Label(); !unchanged[name] {
			c.removed = append(c.removed, d.running[name].handle)
		}
	}
	return c
}

// apply prepares the new outputs, waiting up to timeout for each, and then gives
// the engine the difference. If it fails, nothing has changed. If it succeeds, the
// new outputs hold their packets until commit; Stop instead discards them.
func (d *Daemon) apply(ctx context.Context, flows []Flow, timeout time.Duration) (*change, error) {
	c := d.diff(flows)
	configs, err := d.prepare(ctx, c.added, timeout)
	if err == nil {
		c.handles, err = d.Engine.Apply(ctx, engine.Change{Add: configs, Remove: c.removed})
	}
	if err != nil {
		return nil, errors.Join(err, d.outputs.discard())
	}
	return c, nil
}

func (d *Daemon) prepare(ctx context.Context, flows []Flow, timeout time.Duration) ([]engine.FlowConfig, error) {
	configs := make([]engine.FlowConfig, len(flows))
	for i, f := range flows {
		var outputs []output.Output
		for _, spec := range f.Outputs {
			o, err := d.outputs.get(ctx, spec, timeout)
			if err != nil {
				return nil, err
			}
			outputs = append(outputs, o)
		}
		name := f.Label()
		configs[i] = engine.FlowConfig{
			Name:       name,
			Rules:      f.AllRules(),
			NewHandler: func(tileID int) tile.Handler { return d.newHandler(outputs, name, tileID) },
		}
	}
	return configs, nil
}

// newHandler returns a flow's handler on one tile. With one output and no tracking
// of sources, that is the output's own handler.
func (d *Daemon) newHandler(outputs []output.Output, flowName string, tileID int) tile.Handler {
	deliver := output.NewHandler(outputs, flowName, tileID)
	if d.sources == nil {
		return deliver
	}
	track := d.sources.NewHandler(flowName, tileID)
	return func(b *tile.Batch) {
		track(b) // first, as an output may rewrite the frames
		deliver(b)
	}
}

// commit puts the new outputs in force, and closes those that no flow has any more.
func (d *Daemon) commit(c *change) {
	d.outputs.commit(c.flows)
	for _, warning := range optionWarnings(c.added) {
		d.log.Warn(warning.Error())
	}
	for _, f := range c.removed {
		delete(d.running, f.Name())
	}
	for i, f := range c.added {
		d.running[f.Label()] = runningFlow{f, c.handles[i]}
	}
	d.mu.Lock()
	d.flows = c.flows
	for _, f := range c.removed {
		// A replaced flow's counts carry on in the engine, in its successor.
		if _, replaced := d.running[f.Name()]; !replaced {
			final := f.Stats()
			addFlowCounts(d.removed, FlowSummary{f.Name(), final.Delivered, final.Bytes})
		}
	}
	d.mu.Unlock()
	d.outputs.closeUnused(c.flows)
}
