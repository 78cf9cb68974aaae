package main

import (
	"github.com/spf13/cobra"

	"github.com/millrace-io/millrace/internal/app/doctor"
)

func (a *app) doctorCommand() *cobra.Command {
	var names []string
	var asJSON bool
	cmd := &cobra.Command{
		Use: "doctor", Short: "Say which back end each interface would get, and what to fix", Args: cobra.NoArgs,
		Long: "Doctor lists the interfaces and cards, says which back end each would get and why\n" +
			"not a faster one, and checks the host's settings. It changes nothing.\n" +
			"Run it as the user who will run millrace: the answers depend on its privileges.",
		RunE: func(*cobra.Command, []string) error {
			host, err := doctor.ThisHost()
			if err != nil {
				return err
			}
			report, err := doctor.Examine(host, names...)
			if err != nil {
				return err
			}
			return a.writeReport(asJSON, report)
		},
	}
	cmd.Flags().StringArrayVar(&names, "interface", nil, "examine only this `interface`; repeat it for each port")
	cmd.Flags().BoolVar(&asJSON, "json", false, "write the report as JSON")
	return cmd
}
