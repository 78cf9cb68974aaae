package main

import (
	"context"
	"errors"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/millrace-io/millrace/internal/daemon"
	"github.com/millrace-io/millrace/internal/output"
)

type runFlags struct {
	engine  engineFlags
	flows   flowFlags
	service serviceFlags
	summary summaryFile
}

func (a *app) runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Receive flows and send them to outputs",
		Example: "  millrace run --flow udp:9000 --output json\n" +
			"  millrace run --interface eth0 --tiles 4 --flow udp:2055 --flow gre/udp:9001 --metrics :9464",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.run(cmd.Context(), &f) },
	}
	f.engine.register(cmd.Flags())
	f.flows.register(cmd.Flags())
	f.service.register(cmd.Flags(), 0)
	f.summary.register(cmd.Flags())
	return cmd
}

func (a *app) run(ctx context.Context, f *runFlags) (err error) {
	cfg := daemon.Config{Env: output.Env{Stdout: a.stdout, Log: a.log}}
	if cfg.Engine, err = f.engine.config(); err != nil {
		return err
	}
	if err := errors.Join(f.flows.apply(&cfg), f.service.apply(&cfg), f.summary.check()); err != nil {
		return err
	}
	if len(cfg.Flows) == 0 {
		return usagef("no flow to take; name one, as in --flow udp:9000")
	}
	signal.Ignore(syscall.SIGPIPE) // a reader that goes away costs only its own output
	makeRoomFor(cfg.Engine)
	d, err := daemon.Start(cfg)
	if err != nil {
		return err
	}
	ctx, cancel := f.service.limit(ctx)
	defer cancel()
	<-ctx.Done()
	summary, err := a.stop(d)
	return errors.Join(err, writeSummary(f.summary, a.stdout, summary))
}
