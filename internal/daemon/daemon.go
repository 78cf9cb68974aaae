// Package daemon joins an engine, its flows' outputs and an HTTP listener.
package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/output"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/tile"
)

// Config describes a daemon.
type Config struct {
	Engine engine.Config
	Flows  []Flow
	// Metrics is the HTTP listener's address; empty for none.
	Metrics string
	Env     output.Env
}

// A Flow is a rule and where its packets go. Flows may share outputs.
type Flow struct {
	Name    string
	Rule    flow.Rule
	Outputs []output.Spec
}

// A Daemon is a running engine with outputs.
type Daemon struct {
	Engine *engine.Engine

	log     *zap.Logger
	outputs map[output.Spec]output.Output
	ready   atomic.Bool
	cleanup undo.Stack
}

// Start returns once the rules are installed. The daemon must be stopped.
func Start(cfg Config) (*Daemon, error) {
	d := &Daemon{log: cfg.Env.Log, outputs: map[output.Spec]output.Output{}}
	if err := d.start(cfg); err != nil {
		return nil, errors.Join(err, d.Stop())
	}
	return d, nil
}

func (d *Daemon) start(cfg Config) (err error) {
	cfg.Engine.Logger = slog.New(zapslog.NewHandler(d.log.Core(), zapslog.AddStacktraceAt(slog.LevelError+1)))
	if d.Engine, err = engine.Open(cfg.Engine); err != nil {
		return err
	}
	for _, f := range cfg.Flows {
		if err := d.openOutputs(f, cfg.Env); err != nil {
			return err
		}
	}
	if cfg.Metrics != "" {
		if err := d.serve(cfg.Metrics); err != nil {
			return err
		}
	}
	if err := d.Engine.Start(); err != nil {
		return err
	}
	for _, f := range cfg.Flows {
		if _, err := d.Engine.AddFlow(engine.FlowConfig{Name: f.Name, Rule: f.Rule, NewHandler: d.handlerMaker(f)}); err != nil {
			return err
		}
	}
	d.ready.Store(true)
	d.log.Info("ready", zap.Int("flows", len(cfg.Flows)))
	return nil
}

func (d *Daemon) openOutputs(f Flow, env output.Env) error {
	for _, spec := range f.Outputs {
		if d.outputs[spec] != nil {
			continue
		}
		out, err := spec.Open(env)
		if err != nil {
			return fmt.Errorf("output %v: %w", spec, err)
		}
		d.outputs[spec] = out
	}
	return nil
}

func (d *Daemon) handlerMaker(f Flow) func(tileID int) tile.Handler {
	return func(tileID int) tile.Handler {
		var handlers []tile.Handler
		for _, spec := range f.Outputs {
			if h := d.outputs[spec].NewHandler(f.Name, tileID); h != nil {
				handlers = append(handlers, h)
			}
		}
		return func(b *tile.Batch) {
			for _, h := range handlers {
				h(b)
			}
		}
	}
}

// Stop drains the engine, then the outputs. The listener answers until the end.
func (d *Daemon) Stop() error {
	d.ready.Store(false)
	var errs []error
	if d.Engine != nil {
		errs = append(errs, d.Engine.Close())
	}
	for spec, out := range d.outputs {
		if err := out.Close(); err != nil {
			errs = append(errs, fmt.Errorf("output %v: %w", spec, err))
		}
	}
	return errors.Join(append(errs, d.cleanup.Run())...)
}
