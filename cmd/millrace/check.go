package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millrace-io/millrace/internal/app/daemon"
)

func (a *app) checkCommand() *cobra.Command {
	var f configFlags
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Validate a configuration, without opening anything",
		Long: "Check reads a file and flags as run does, and lists the flows that they make. It opens no\n" +
			"interface, port or output, so it is safe beside a running daemon.",
		Example: "  millrace check --config /etc/millrace/millrace.toml",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cfg, err := f.load()
			if err != nil {
				return err
			}
			for _, warning := range daemon.Warnings(cmd.Context(), cfg.Flows) {
				a.log.Warn(warning.Error())
			}
			var report strings.Builder
			fmt.Fprintf(&report, "valid: backend %s, interface %s, tiles %d, metrics %s\n", cfg.Engine.Backend,
				cmp.Or(strings.Join(cfg.Interfaces(), " and "), "none"), max(cfg.Engine.Tiles, len(cfg.Engine.CPUs), 1), cmp.Or(cfg.Metrics, "off"))
			for _, flow := range cfg.Flows {
				fmt.Fprintf(&report, "flow %q takes %v\n", flow.Label(), flow.Rule)
				for _, spec := range flow.Outputs {
					fmt.Fprintf(&report, "  to %v\n", spec)
				}
			}
			_, err = fmt.Fprint(a.stdout, report.String())
			return err
		},
	}
	f.register(cmd.Flags())
	return cmd
}
