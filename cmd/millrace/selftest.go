package main

import (
	"github.com/spf13/cobra"

	"github.com/millrace-io/millrace/internal/app/selftest"
)

func (a *app) selftestCommand() *cobra.Command {
	cfg := selftest.Config{Version: version()}
	var asJSON bool
	cmd := &cobra.Command{
		Use: "selftest --interface IF", Short: "Check the mlx5 driver against a ConnectX card", Args: cobra.NoArgs,
		Long: "Selftest checks steering, RSS, checksums, the fast paths, queue recovery and the drop\n" +
			"counters, with frames that the port sends to itself, or that --peer sends to it.\n" +
			"It takes no other traffic.\n" +
			"It needs CAP_NET_RAW. Its report is fit to paste into a bug.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := selftest.Run(cmd.Context(), cfg)
			if err != nil {
				return err
			}
			return a.writeReport(asJSON, report)
		},
	}
	cmd.Flags().StringVar(&cfg.Interface, "interface", "", "test the card behind this `interface`")
	cmd.Flags().StringVar(&cfg.Peer, "peer", "", "send from this ConnectX `interface`, which is cabled to the first")
	cmd.Flags().BoolVar(&asJSON, "json", false, "write the report as JSON")
	_ = cmd.MarkFlagRequired("interface") // it fails only for a flag that does not exist
	return cmd
}
