package main

import (
	"io"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/samplicator"
)

func (a *app) importCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import",
		Short: "Convert another program's configuration",
		Args:  cobra.ArbitraryArgs,
		RunE: func(*cobra.Command, []string) error {
			return usagef("name the program to import from, as in millrace import samplicator FILE")
		},
	}
	cmd.AddCommand(a.samplicatorCommand())
	return cmd
}

// samplicatorExtras are its flags that have no counterpart. They are accepted, so
// that a whole command line can be pasted.
var samplicatorExtras = []struct {
	letter, name string
	isSwitch     bool
	advice       string
}{
	{"d", "debug", false, "use --log-level, or millrace sources"},
	{"f", "fork", true, "run millrace under a service manager"},
	{"m", "pid-file", false, "run millrace under a service manager"},
	{"n", "no-checksum", true, "millrace always sends checksums"},
	{"t", "timeout", false, "millrace keeps running when idle, and millrace sources shows who has gone quiet"},
	{"u", "max-size", false, "millrace forwards every datagram whole"},
	{"x", "delay", false, "an output's rate= limits packets a second, but leaves out the excess rather than delay it"},
}

func (a *app) samplicatorCommand() *cobra.Command {
	var (
		o            samplicator.Options
		path, buffer string
	)
	cmd := &cobra.Command{
		Use:   "samplicator FILE [RECEIVER...]",
		Short: "Print a configuration that forwards as samplicator's does",
		Long: "Samplicator converts the file that samplicate reads with -c; - is standard input. Give it the rest of\n" +
			"samplicate's command line too: the port and -S are not in the file. Receivers get every packet.",
		Example: "  millrace import samplicator /etc/samplicator.conf -p 2055 -S >millrace.toml",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			o.Receivers = args
			if path == "" && len(args) == 0 {
				return usagef("name samplicator's file; if it has none, give /dev/null and then the receivers")
			}
			if path == "" {
				path = args[0]
				o.Receivers = args[1:]
			}
			if buffer != "" {
				if o.Buffer, err = config.ParseBuffer(buffer); err != nil {
					return usagef("-b: %w", err)
				}
			}
			return a.importSamplicator(path, o, cmd.Flags())
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&path, "config", "c", "", "samplicator's `file`, in place of the first argument")
	flags.StringVarP(&o.Port, "port", "p", "2000", "the `port` on which it listens")
	flags.StringVarP(&o.Address, "address", "s", "", "the `address` on which it listens (default: any)")
	flags.BoolVarP(&o.Spoof, "spoof", "S", false, "keep each packet's source address")
	flags.StringVarP(&buffer, "buffer", "b", "", "the `size` of its receive buffer; kept if it is over 16MiB")
	flags.BoolVarP(&o.IPv4, "ipv4", "4", false, "listen on IPv4 only")
	flags.BoolVarP(&o.IPv6, "ipv6", "6", false, "listen on IPv6 only")
	for _, extra := range samplicatorExtras {
		if extra.isSwitch {
			flags.BoolP(extra.name, extra.letter, false, "")
		} else {
			flags.StringP(extra.name, extra.letter, "", "")
		}
		flags.Lookup(extra.name).Hidden = true
	}
	return cmd
}

func (a *app) importSamplicator(path string, o samplicator.Options, flags *pflag.FlagSet) error {
	if path == "-" {
		path = "/dev/stdin"
	}
	text, err := config.ReadFile(path)
	if err != nil {
		return usageError{err}
	}
	result, err := samplicator.Import(path, text, o)
	if err != nil {
		return usageError{err}
	}
	for _, extra := range samplicatorExtras {
		if flags.Changed(extra.name) {
			a.log.Warn("-" + extra.letter + " is not carried over: " + extra.advice)
		}
	}
	for _, warning := range result.Warnings {
		a.log.Warn(warning)
	}
	_, err = io.WriteString(a.stdout, result.TOML)
	return err
}
