// Package daemon joins an engine, its flows' outputs and an HTTP listener.
package daemon

import (
	"cmp"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/privilege"
	"github.com/millrace-io/millrace/internal/undo"
)

// Config describes a daemon.
type Config struct {
	Engine engine.Config
	Flows  []Flow
	// Metrics is the HTTP listener's address; empty for none.
	Metrics string
	// Pprof also serves Go's profiles there.
	Pprof bool
	// User, if set, is who the whole process becomes before it opens any output.
	User *privilege.User
	// Reloadable makes that user keep the capabilities that Reload needs.
	Reloadable bool
	Env        output.Env
}

// A Flow is a rule and where its packets go. Flows may share outputs.
type Flow struct {
	// Name defaults to the rule's text.
	Name    string
	Rule    flow.Rule
	Outputs []output.Spec
}

// Label returns the name under which the flow is counted.
func (f Flow) Label() string { return cmp.Or(f.Name, f.Rule.String()) }

// Check refuses flows that would feed themselves, and outputs that share a file.
func Check(flows []Flow) error {
	all := make([]output.FlowOutputs, len(flows))
	for i, f := range flows {
		all[i] = output.FlowOutputs{Name: f.Label(), Rule: f.Rule, Outputs: f.Outputs}
	}
	return output.Check(all)
}

// A Daemon is a running engine with outputs. Reload and Stop must be called
// from one goroutine.
type Daemon struct {
	Engine *engine.Engine

	log     *zap.Logger
	routes  map[flow.Rule]*route
	outputs outputSet
	ready   atomic.Bool
	cleanup undo.Stack

	unprivileged bool

	mu      sync.Mutex // guards what scrapes read
	flows   []Flow
	tallies map[string]tallies // of every name that a flow has had
	reloads reloadCounts
}

// Start returns once the rules are installed. The daemon must be stopped.
func Start(cfg Config) (*Daemon, error) {
	d := &Daemon{log: cfg.Env.Log, routes: map[flow.Rule]*route{}, tallies: map[string]tallies{}}
	d.outputs = outputSet{env: cfg.Env, inUse: map[output.Spec]*openOutput{}, ended: map[string]output.Stats{}}
	fresh := missingFiles(cfg.Flows)
	if err := d.start(cfg); err != nil {
		err = errors.Join(err, d.Stop())
		d.removeUnused(fresh)
		return nil, err
	}
	return d, nil
}

func missingFiles(flows []Flow) map[output.Spec]bool {
	missing := map[output.Spec]bool{}
	for _, f := range flows {
		for _, spec := range f.Outputs {
			if _, err := os.Lstat(spec.File); spec.File != "" && spec.File != "-" && errors.Is(err, fs.ErrNotExist) {
				missing[spec] = true
			}
		}
	}
	return missing
}

// removeUnused removes the files that a failed start made and put no packet in,
// which would make the next start fail too.
func (d *Daemon) removeUnused(fresh map[output.Spec]bool) {
	all := d.outputs.stats(true)
	for spec := range fresh {
		if stats, opened := all[spec.String()]; opened && stats.Sent == 0 {
			_ = os.Remove(spec.File) // a rotating recorder has no file of that name
		}
	}
}

func (d *Daemon) start(cfg Config) (err error) {
	cfg.Engine.Logger = slog.New(zapslog.NewHandler(d.log.Core(), zapslog.AddStacktraceAt(slog.LevelError+1)))
	if d.Engine, err = engine.Open(cfg.Engine); err != nil {
		return err
	}
	if cfg.Metrics != "" {
		if err := d.serve(cfg.Metrics, cfg.Pprof); err != nil {
			return err
		}
	}
	if err := d.Engine.Start(); err != nil {
		return err
	}
	if err := d.asUser(cfg, func() error { return d.apply(cfg.Flows) }); err != nil {
		return err
	}
	d.ready.Store(true)
	d.log.Info("ready", zap.Int("flows", len(cfg.Flows)))
	return nil
}

// Stop drains the engine, then the outputs. The listener answers until the end.
func (d *Daemon) Stop() (err error) {
	d.ready.Store(false)
	if d.Engine != nil {
		err = d.Engine.Close()
	}
	return errors.Join(err, d.outputs.close(), d.cleanup.Run())
}
