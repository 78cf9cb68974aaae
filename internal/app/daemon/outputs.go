package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/output/file"
)

// noTimeout lets an output take as long as it needs to be prepared.
const noTimeout time.Duration = 0

// An outputSet holds the outputs that flows share. An output is first prepared,
// then in use, and at last closing. Only stats may be called concurrently
// with another method.
type outputSet struct {
	env      output.Env
	prepared map[output.Spec]output.Output // for the change in progress
	closers  sync.WaitGroup
	events   *prometheus.CounterVec // by kind

	mu      sync.Mutex
	inUse   map[output.Spec]output.Output
	closing map[*closingOutput]bool
	closed  map[string]output.Stats // final counts, summed by name
}

type closingOutput struct {
	output.Output
	name string
}

func newOutputSet(env output.Env) *outputSet {
	s := &outputSet{
		env:      env,
		prepared: map[output.Spec]output.Output{},
		inUse:    map[output.Spec]output.Output{},
		closing:  map[*closingOutput]bool{},
		closed:   map[string]output.Stats{},
		events:   prometheus.NewCounterVec(outputEvents, []string{"kind"}),
	}
	for _, kind := range output.EventKinds() {
		s.events.WithLabelValues(kind) // Prometheus sees no increase in a series that begins at 1
	}
	s.env.Group = new(output.Group)
	s.env.Event = func(kind string) { s.events.WithLabelValues(kind).Inc() }
	return s
}

// get returns the output for a spec, and prepares it if there is none yet.
func (s *outputSet) get(ctx context.Context, spec output.Spec, timeout time.Duration) (output.Output, error) {
	if o := cmp.Or(s.inUse[spec], s.prepared[spec]); o != nil {
		return o, nil
	}
	if timeout != noTimeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("it did not open in %v", timeout))
		defer cancel()
	}
	env := s.env // the call may outlast this one
	o, err := Await(ctx, func() (output.Output, error) { return spec.Prepare(ctx, env) }, output.Output.Close)
	if err != nil {
		return nil, fmt.Errorf("output %s: %w", spec.Name(), err)
	}
	s.prepared[spec] = o
	return o, nil
}

// discard closes the prepared outputs, which then leave no mark.
func (s *outputSet) discard() error {
	var errs []error
	for spec, o := range s.prepared {
		if err := o.Close(); err != nil {
			errs = append(errs, fmt.Errorf("output %s: %w", spec.Name(), err))
		}
	}
	clear(s.prepared)
	return errors.Join(errs...)
}

// commit puts the prepared outputs in use, for the flows that are now in force.
func (s *outputSet) commit(flows []Flow) {
	s.env.OpenLater = false // only at start: a reload that fails leaves the daemon running
	s.env.Group.SetFlows(flowOutputs(flows))
	for _, o := range s.prepared {
		o.Commit()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.Copy(s.inUse, s.prepared)
	clear(s.prepared)
}

// closeUnused closes the outputs that none of the flows has. It does not wait
// for them, so one that hangs delays no reload.
func (s *outputSet) closeUnused(flows []Flow) {
	unused := maps.Clone(s.inUse)
	for _, f := range flows {
		for _, spec := range f.Outputs {
			delete(unused, spec)
		}
	}
	for spec := range unused {
		s.closeInBackground(spec, func(err error) {
			s.env.Log.Error("an output that was removed did not close cleanly", zap.Error(err))
		})
	}
}

// close closes all the outputs in parallel, and waits for them.
func (s *outputSet) close() error {
	failures := make(chan error, len(s.inUse))
	for spec := range s.inUse {
		s.closeInBackground(spec, func(err error) { failures <- err })
	}
	errs := []error{s.discard()}
	s.closers.Wait()
	close(failures)
	for err := range failures {
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (s *outputSet) closeInBackground(spec output.Spec, failed func(error)) {
	o := &closingOutput{s.inUse[spec], spec.Name()}
	s.mu.Lock()
	delete(s.inUse, spec)
	s.closing[o] = true
	s.mu.Unlock()
	s.closers.Go(func() {
		if err := o.Close(); err != nil {
			failed(fmt.Errorf("output %s: %w", o.name, err))
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.closing, o)
		addStats(s.closed, o.name, withoutHealth(o.Stats()))
	})
}

// stats returns counts by name. Those of an output that comes back carry on
// from where they were.
func (s *outputSet) stats(withClosed bool) map[string]output.Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string]output.Stats{}
	addClosed := func(name string) {
		if _, added := all[name]; !added {
			addStats(all, name, s.closed[name])
		}
	}
	for o := range s.closing {
		addClosed(o.name)
		addStats(all, o.name, withoutHealth(o.Stats()))
	}
	for spec, o := range s.inUse {
		name := spec.Name()
		addClosed(name)
		addStats(all, name, o.Stats())
	}
	if withClosed {
		for name := range s.closed {
			addClosed(name)
		}
	}
	return all
}

// WritesOnlyToStdout reports whether standard output is all that any flow is sent to.
func (d *Daemon) WritesOnlyToStdout() bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, f := range d.flows {
		if len(f.Outputs) != 1 || !file.IsStdout(f.Outputs[0].File) {
			return false
		}
	}
	return len(d.flows) > 0
}

// withoutHealth is for an output that probes no more. Its last verdict would alert for ever.
func withoutHealth(s output.Stats) output.Stats {
	s.Up = nil
	s.Parts = maps.Clone(s.Parts)
	for destination, part := range s.Parts {
		s.Parts[destination] = withoutHealth(part)
	}
	return s
}

// addStats skips an output that counts nothing.
func addStats(all map[string]output.Stats, name string, more output.Stats) {
	if more.Drops == nil {
		return
	}
	sum, ok := all[name]
	if !ok {
		sum.Drops, sum.Parts = map[string]uint64{}, map[string]output.Stats{}
	}
	sum.Sent += more.Sent
	sum.Queued += more.Queued
	sum.Sequence = cmp.Or(more.Sequence, sum.Sequence) // verdicts cannot be summed, so the newest stand
	for reason, n := range more.Drops {
		sum.Drops[reason] += n
	}
	sum.Up = cmp.Or(more.Up, sum.Up)
	if more.ByKernel != nil {
		sum.ByKernel = new(*more.ByKernel + *cmp.Or(sum.ByKernel, new(uint64)))
	}
	for option, n := range more.Skipped {
		if sum.Skipped == nil {
			sum.Skipped = map[string]uint64{}
		}
		sum.Skipped[option] += n
	}
	for destination, part := range more.Parts {
		addStats(sum.Parts, destination, part)
	}
	all[name] = sum
}
