package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/exp/zapslog"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/gen"
)

// A genSummary is the engine's counts, and then what only the generator knows.
type genSummary struct {
	daemon.Summary
	Ports   int         `json:"source_ports"`
	Seconds float64     `json:"seconds,omitempty"`
	Rate    float64     `json:"rate,omitempty"`
	Echo    *gen.Echo   `json:"echo,omitempty"`
	Search  *gen.Search `json:"search,omitempty"`
}

func (a *app) genCommand() *cobra.Command {
	var f genFlags
	cmd := &cobra.Command{
		Use:   "gen --to ADDR:PORT",
		Short: "Send numbered datagrams, plain or in a tunnel, at a set rate, and time their echoes",
		Example: "  millrace gen --to 127.0.0.1:9000 --rate 100k --duration 10s\n" +
			"  millrace gen --to 198.18.0.2:9000 --interface eth0 --tiles 4 --flows 1024 --imix\n" +
			"  millrace gen --to 198.18.0.2:9000 --interface eth0 --search",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.gen(cmd.Context(), &f) },
	}
	f.register(cmd.Flags())
	return cmd
}

func (a *app) gen(ctx context.Context, f *genFlags) error {
	cfg, plan, err := f.read()
	if err != nil {
		return err
	}
	makeRoomFor(cfg.Engine)
	cfg.Engine.Logger = slog.New(zapslog.NewHandler(a.log.Core(), zapslog.AddStacktraceAt(slog.LevelError+1)))
	g, err := gen.Open(ctx, cfg)
	if err != nil {
		return err
	}
	a.log.Info("ready", zap.Stringer("to", cfg.To), zap.Int("flows", g.Flows()))
	s := genSummary{Ports: g.Flows()}
	if f.search {
		plan.Duration = cmp.Or(plan.Duration, time.Second)
		err = a.search(ctx, g, plan, &s)
	} else {
		err = a.generate(ctx, g, plan, &s)
	}
	err = errors.Join(err, g.Close())
	s.Summary = daemon.Summarize(g.Engine)
	s.Reason = g.Reason
	return errors.Join(err, writeSummary(f.summary, a.stdout, s))
}

func (a *app) generate(ctx context.Context, g *gen.Generator, plan gen.Plan, s *genSummary) error {
	stop := a.logRates(g)
	r, err := g.Run(ctx, plan)
	stop()
	s.Seconds, s.Rate, s.Echo = r.Seconds, r.Rate, r.Echo
	a.log.Info("done", resultFields(r)...)
	switch {
	case err != nil:
		return err
	case r.Refused > 0 && (r.Sent == 0 || plan.Count > 0):
		return fmt.Errorf("the device or the kernel refused %d of %d packets; check the link, the route and the firewall", r.Refused, r.Refused+r.Sent)
	case r.Echo != nil && r.Echo.Answered == 0 && r.Sent > 0:
		return gen.ErrNoEcho
	case !r.Held(plan.Rate) && r.Seconds >= 0.5: // a shorter run is too short to tell
		a.log.Warn(fmt.Sprintf("reached only %.0f of %d packets a second; try more tiles, or a faster back end", r.Rate, plan.Rate))
	}
	return nil
}

func (a *app) search(ctx context.Context, g *gen.Generator, first gen.Plan, s *genSummary) error {
	found, err := gen.FindRate(ctx, g.Run, first, func(t gen.Trial) {
		a.log.Info("trial", append([]zap.Field{zap.Uint64("asked", t.Asked), zap.Bool("passed", t.Passed)}, resultFields(t.Result)...)...)
	})
	s.Search = &found
	switch {
	case err != nil:
		return err
	case ctx.Err() != nil:
		a.log.Warn("the search was cut short", zap.Uint64("highest_rate_so_far", found.Rate))
	case found.Rate == 0:
		return errors.New("packets were lost at every rate; check the path at a low --rate with --latency")
	default:
		a.log.Info("highest rate with no loss", zap.Uint64("rate", found.Rate))
	}
	return nil
}

func resultFields(r gen.Result) []zap.Field {
	fields := []zap.Field{zap.Uint64("sent", r.Sent), zap.Uint64("refused", r.Refused), zap.Int("rate", int(r.Rate+0.5))}
	if r.Echo != nil {
		fields = append(fields, zap.Reflect("echo", r.Echo))
	}
	return fields
}

// logRates logs each second's rates until it is stopped.
func (a *app) logRates(g *gen.Generator) (stop func()) {
	stopping, tick := make(chan struct{}), time.NewTicker(time.Second)
	before, last := g.Engine.Stats(), time.Now()
	go func() {
		defer tick.Stop()
		for {
			select {
			case <-stopping:
				return
			case <-tick.C:
			}
			stats, now := g.Engine.Stats(), time.Now()
			rate := func(n uint64) int { return int(float64(n)/now.Sub(last).Seconds() + 0.5) }
			a.log.Info("sending", zap.Int("pps", rate(stats.Sent-before.Sent)), zap.Int("reply_pps", rate(stats.Delivered-before.Delivered)),
				zap.Uint64("sent", stats.Sent), zap.Uint64("refused", total(stats.SendDrops)))
			before, last = stats, now
		}
	}()
	return func() { stopping <- struct{}{} }
}
