package daemon

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/undo"
)

// openPatience bounds a reload's wait for an output, such as a FIFO with no reader.
const openPatience = 3 * time.Second

type reloadCounts struct {
	applied, failed uint64
	stale           bool // the file says something that is not in force
}

// Reload replaces the flows with those that load returns, beside the keys whose
// change needs a restart. A flow whose rule stays loses nothing. After a failure,
// which is logged and returned, the earlier flows are in force.
func (d *Daemon) Reload(load func() (flows []Flow, needRestart []string, err error)) error {
	flows, needRestart, err := load()
	if err == nil {
		err = d.apply(flows)
	}
	if d.unprivileged && errors.Is(err, unix.EPERM) {
		err = fmt.Errorf("%w; the daemon kept only the capabilities for the flows it started with, so restart it", err)
	}
	d.mu.Lock()
	if d.reloads.stale = err != nil || len(needRestart) > 0; err != nil {
		d.reloads.failed++
	} else {
		d.reloads.applied++
	}
	d.mu.Unlock()
	if err != nil {
		d.log.Error("reload failed; the running configuration stays in force", zap.Error(err))
		return err
	}
	if len(needRestart) > 0 {
		d.log.Warn("these keys have changed, and take effect only at a restart", zap.Strings("keys", needRestart))
	}
	d.log.Info("reloaded", zap.Int("flows", len(flows)))
	return nil
}

// apply does all that can fail before anything that cannot be undone.
func (d *Daemon) apply(flows []Flow) error {
	defer func() { d.outputs.retain(d.flows) }()
	var patience time.Duration
	if d.ready.Load() {
		patience = openPatience
	}
	if err := d.outputs.open(flows, patience); err != nil {
		return err
	}
	unwanted := maps.Clone(d.routes)
	var kept, added []Flow
	for _, f := range flows {
		if unwanted[f.Rule] != nil {
			kept = append(kept, f)
			delete(unwanted, f.Rule)
		} else {
			added = append(added, f)
		}
	}
	var back undo.Stack
	if err := d.addRoutes(added, unwanted, &back); err != nil {
		if failed := back.Run(); failed != nil {
			err = errors.Join(err, fmt.Errorf("restoring the earlier flows: %w", failed))
			d.setFlows(slices.DeleteFunc(slices.Clone(d.flows), func(f Flow) bool { return d.routes[f.Rule] == nil }))
		}
		return err
	}
	for _, f := range kept {
		d.point(d.routes[f.Rule], f)
	}
	for rule, r := range unwanted {
		if err := d.removeRoute(r); err != nil {
			d.log.Error("a removed flow's traffic may not be back with the kernel", zap.Stringer("rule", rule), zap.Error(err))
		}
	}
	d.setFlows(flows)
	return nil
}

// addRoutes leaves for last the rules that overlap unwanted ones. Those must be
// removed first, which makes a gap in their traffic even if it is undone.
func (d *Daemon) addRoutes(flows []Flow, unwanted map[flow.Rule]*route, back *undo.Stack) error {
	var free, blocked []Flow
	old := slices.Collect(maps.Keys(unwanted))
	for _, f := range flows {
		if slices.ContainsFunc(old, f.Rule.Overlaps) {
			blocked = append(blocked, f)
		} else {
			free = append(free, f)
		}
	}
	add := func(flows ...Flow) error {
		if err := d.addTogether(flows...); err != nil {
			return err
		}
		for _, f := range flows {
			back.Push(func() error { return d.removeRoute(d.routes[f.Rule]) })
		}
		return nil
	}
	if err := add(free...); err != nil {
		return err
	}
	for _, f := range blocked {
		for rule, r := range unwanted {
			if !rule.Overlaps(f.Rule) {
				continue
			}
			delete(unwanted, rule)
			back.Push(func() error { return d.addTogether(r.config) })
			if err := d.removeRoute(r); err != nil {
				return err
			}
		}
		if err := add(f); err != nil {
			return err
		}
	}
	return nil
}

func (d *Daemon) setFlows(flows []Flow) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.flows = flows
}
