package main

import (
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/millrace-io/millrace/internal/app/socketfile"
	"github.com/millrace-io/millrace/internal/app/sources"
)

func (a *app) sourcesCommand() *cobra.Command {
	var (
		path, flowName string
		quietFor       time.Duration
		asJSON         bool
	)
	cmd := &cobra.Command{
		Use:   "sources --control PATH",
		Short: "List who sends to a running daemon, and who has gone quiet",
		Long: "Sources lists the packets, bytes and last time seen of each address that has sent to a flow.\n" +
			"Steady senders come first, and the quietest of them at the top. It prints a table on a\n" +
			"terminal, and JSON otherwise.",
		Example: "  millrace sources --control /run/millrace/control\n" +
			"  millrace sources --control /run/millrace/control --flow netflow --quiet-for 5m",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := socketfile.CheckPath(path); err != nil {
				return usagef("--control: %w", err)
			}
			if quietFor < 0 {
				return usagef("--quiet-for is %v and must not be negative", quietFor)
			}
			report, err := sources.Fetch(cmd.Context(), path)
			if err != nil {
				return err
			}
			if flowName != "" {
				report.Sources = slices.DeleteFunc(report.Sources, func(s sources.Source) bool { return s.Flow != flowName })
				if len(report.Sources) == 0 {
					a.log.Warn("the daemon has no flow of that name, or nothing has come to it")
				}
			}
			report.Sources = slices.DeleteFunc(report.Sources, func(s sources.Source) bool { return s.QuietSeconds < quietFor.Seconds() })
			if !cmd.Flags().Changed("json") {
				asJSON = !a.onTerminal()
			}
			return a.writeReport(asJSON, report)
		},
	}
	cmd.Flags().StringVar(&path, "control", "", "`path` of the daemon's control socket")
	cmd.Flags().StringVar(&flowName, "flow", "", "list only the flow of this `name`")
	cmd.Flags().DurationVar(&quietFor, "quiet-for", 0, "list only sources that have sent nothing for this `time`, such as 5m")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON even on a terminal; --json=false always prints the table")
	cobra.CheckErr(cmd.MarkFlagRequired("control"))
	return cmd
}

func (a *app) onTerminal() bool {
	file, isFile := a.stdout.(*os.File)
	return isFile && term.IsTerminal(int(file.Fd()))
}
