package main

import (
	"context"
	"io"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/socketfile"
	"github.com/millrace-io/millrace/internal/app/tap"
)

func (a *app) tapCommand() *cobra.Command {
	var (
		path    string
		request tap.Request
		asText  bool
	)
	cmd := &cobra.Command{
		Use:   "tap --control PATH [RULE]",
		Short: "Show a running daemon's packets, or those that it drops",
		Long: "Tap shows the packets that a running daemon receives, which tcpdump cannot see on a bypassed\n" +
			"interface. A rule narrows them. It prints a line a packet on a terminal, and otherwise writes\n" +
			"pcapng. A tap that falls behind loses only its own packets, and says how many.",
		Example: "  millrace tap --control /run/millrace/control udp:2055,src=198.18.0.7\n" +
			"  millrace tap --control /run/millrace/control --dropped --count 20\n" +
			"  millrace tap --control /run/millrace/control | tcpdump -nr -",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := socketfile.CheckPath(path); err != nil {
				return usagef("--control: %w", err)
			}
			if request.Count < 0 {
				return usagef("--count is %d and must not be negative", request.Count)
			}
			if len(args) > 0 {
				rule, err := flow.Parse(args[0])
				if err != nil {
					return usageError{err}
				}
				request.Rule = &rule
			}
			if !cmd.Flags().Changed("text") {
				asText = a.onTerminal()
			}
			return a.tap(cmd.Context(), path, request, asText)
		},
	}
	cmd.Flags().StringVar(&path, "control", "", "`path` of the daemon's control socket")
	cmd.Flags().BoolVar(&request.Dropped, "dropped", false, "show only the packets that the daemon drops, with their reasons")
	cmd.Flags().Int64Var(&request.Count, "count", 0, "end after `N` packets")
	cmd.Flags().BoolVar(&asText, "text", false, "print a line a packet even off a terminal")
	cobra.CheckErr(cmd.MarkFlagRequired("control"))
	return cmd
}

func (a *app) tap(ctx context.Context, path string, request tap.Request, asText bool) error {
	signal.Ignore(syscall.SIGPIPE) // the counts are due even if the reader leaves first
	client, err := tap.Attach(ctx, path, request)
	if err != nil {
		return err
	}
	a.log.Info("attached")
	counts, err := client.Run(ctx, func(pcapng io.Reader) error {
		if asText {
			return tap.Print(a.stdout, pcapng, request.Rule)
		}
		_, err := io.Copy(a.stdout, pcapng)
		return err
	})
	if counts.DaemonStopped {
		a.log.Info("the daemon has stopped")
	}
	fields := []zap.Field{zap.Uint64("shown", counts.Shown), zap.Uint64("lost", counts.Lost)}
	switch {
	case counts.ReaderLeft:
		a.log.Info("the output's reader has left", fields...)
	case counts.Lost > 0:
		a.log.Warn("some packets were not read in time; to lose none, narrow the rule or write to a file", fields...)
	case err == nil:
		a.log.Info("detached", fields...)
	}
	return err
}
