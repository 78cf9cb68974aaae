// Package daemon joins an engine, its flows' outputs and an HTTP listener.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/privilege"
	"github.com/millrace-io/millrace/internal/app/sources"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/seam"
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
	// Control is the control socket's path; empty for none.
	Control string
	// MaxSources is how many sources each tile tracks for the control socket; 0 for none.
	MaxSources int
	// User, if set, is who the whole process becomes before it opens any output.
	User *privilege.User
	// Reloadable makes that user keep the capabilities that Reload needs.
	Reloadable bool
	// CheckAccess, if set, runs as that user before any output is prepared. Its
	// error fails the start.
	CheckAccess func() error
	// Env is given to outputs, with the daemon's own Host, Event and Group.
	Env output.Env
}

// Interfaces lists the configured interfaces, in the order of the engine's ports.
func (c Config) Interfaces() []string {
	if c.Engine.Interface == "" {
		return c.Engine.Interfaces
	}
	return append([]string{c.Engine.Interface}, c.Engine.Interfaces...)
}

// A Daemon is a running engine with outputs. Reload and Stop must be called
// from one goroutine.
type Daemon struct {
	Engine *engine.Engine

	log          *zap.Logger
	running      map[string]runningFlow // by name
	outputs      *outputSet
	sources      *sources.Tracker // nil if they are not tracked
	ready        atomic.Bool
	cleanup      undo.Stack
	unprivileged bool

	mu    sync.RWMutex // guards what scrapes read
	flows []Flow       // in the configuration's order
	// removed sums the final counts of the flows that reloads have removed, by name.
	// The engine has forgotten them, and a name that comes back carries on from here.
	removed map[string]FlowSummary
	reloads reloadCounts
}

// Start returns once the rules are installed. The daemon must then be stopped.
// A start that fails, or that ctx ends early, leaves no mark on any output's files.
func Start(ctx context.Context, cfg Config) (*Daemon, error) {
	d := &Daemon{log: cfg.Env.Log, running: map[string]runningFlow{}, removed: map[string]FlowSummary{}}
	monitor := host.NewMonitor(host.Linux{})
	d.cleanup.Push(monitor.Close)
	cfg.Env.Host = monitor
	d.outputs = newOutputSet(cfg.Env)
	if options := seam.OptionsOf(&cfg.Engine); len(options.Cards) == 0 { // a simulated card is not on this host
		options.Host = monitor
	}
	if err := d.start(ctx, cfg); err != nil {
		return nil, errors.Join(err, d.Stop())
	}
	if err := mem.UnmapProgram(); err != nil {
		d.log.Info("the code that ran only at the start stays in memory", zap.Error(err))
	}
	d.ready.Store(true)
	d.log.Info("ready", zap.Int("flows", len(cfg.Flows)), zap.Strings("ports", d.describePorts()))
	return d, nil
}

// defaultRingSize is that of --ring-size. The library may choose more, for a busy service.
const defaultRingSize = 4096

func (d *Daemon) start(ctx context.Context, cfg Config) (err error) {
	cfg.Engine.Logger = slog.New(zapslog.NewHandler(d.log.Core(), zapslog.AddStacktraceAt(slog.LevelError+1)))
	cfg.Engine.RingSize = cmp.Or(cfg.Engine.RingSize, defaultRingSize)
	if cfg.Reloadable { // package config enforces the key at each load, so a reload may change it
		cfg.Engine.Overlap = engine.OverlapSpecific
	}
	d.Engine, err = Await(ctx, func() (*engine.Engine, error) { return engine.Open(cfg.Engine) }, (*engine.Engine).Close)
	if err != nil {
		return err
	}
	d.outputs.env.Engine = d.Engine
	if cfg.Metrics != "" {
		if err := d.serve(cfg.Metrics, cfg.Pprof); err != nil {
			return err
		}
	}
	if err := d.Engine.Start(); err != nil {
		return err
	}
	var first *change
	err = d.asUser(cfg, func() (err error) {
		if err := d.listenForControl(cfg); err != nil {
			return err
		}
		first, err = d.apply(ctx, cfg.Flows, noTimeout)
		return err
	})
	if err != nil {
		return err
	}
	d.commit(first)
	return nil
}

// describePorts returns texts such as "afxdp on eth0".
func (d *Daemon) describePorts() (texts []string) {
	for _, p := range d.Engine.Info().Ports {
		texts = append(texts, fmt.Sprintf("%s on %s", p.Backend, p.Interface))
	}
	return texts
}

// Stop drains the engine, then the outputs. The listener answers until the end.
func (d *Daemon) Stop() (err error) {
	d.ready.Store(false)
	if d.Engine != nil {
		err = d.Engine.Close()
	}
	return errors.Join(err, d.outputs.close(), d.cleanup.Run())
}
