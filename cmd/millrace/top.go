package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/top"
)

func (a *app) topCommand() *cobra.Command {
	var opts top.Options
	cmd := &cobra.Command{
		Use:   "top [ADDRESS]",
		Short: "Watch the rates, drops and queues of a running daemon",
		Long: "Top reads the metrics of the daemon at ADDRESS, by default 127.0.0.1:9464, and shows rates by tile,\n" +
			"flow and output, and drops by reason. Press q to leave. Off a terminal it prints plain lines.",
		Example: "  millrace top\n  millrace top :9500 --interval 10s --count 6 >rates.log",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			address := strings.TrimPrefix(append(args, "127.0.0.1:9464")[0], "http://")
			if opts.Address, err = daemon.ListenAddress(strings.TrimSuffix(strings.TrimSuffix(address, "/"), "/metrics")); err != nil {
				return usageError{err}
			}
			if opts.Interval < 10*time.Millisecond {
				return usagef("--interval is %v and must be at least 10ms", opts.Interval)
			}
			if opts.Count < 0 {
				return usagef("--count is %d and must not be negative", opts.Count)
			}
			return top.Run(cmd.Context(), a.stdout, opts)
		},
	}
	cmd.Flags().DurationVar(&opts.Interval, "interval", time.Second, "`time` between reports")
	cmd.Flags().IntVar(&opts.Count, "count", 0, "stop after this `number` of reports (default: never)")
	return cmd
}
