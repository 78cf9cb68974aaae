package main

import (
	"context"
	"errors"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/rss"
)

// flowFlags say what to take and where to put it.
type flowFlags struct {
	rules, outputs     []string
	checksums, overlap string
}

func (f *flowFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.rules, "flow", nil,
		"take the traffic of a `rule` (repeatable): [TUNNEL/]udp:[ADDR:]PORT or TUNNEL, then any of\n"+
			",src=PREFIX ,vlan=N ,key=N ,port=N ,if=NAME ,tile=N; PORT may be FIRST-LAST or *,\nand TUNNEL is gre, erspan, vxlan or geneve")
	flags.StringVar(&f.overlap, "overlap", "refuse", "`refuse` rules that overlap; or with specific, give a packet to the most specific one")
	flags.StringArrayVar(&f.outputs, "output", nil, output.Help)
	flags.StringVar(&f.checksums, "checksums", "verify", "`verify` drops and counts packets with wrong checksums; ignore delivers them")
}

// apply is for a command without a file.
func (f *flowFlags) apply(cfg *daemon.Config) error {
	if _, err := f.parse(cfg); err != nil {
		return err
	}
	if err := errors.Join(config.CheckRules(*cfg), daemon.Check(cfg.Flows)); err != nil {
		return usageError{err}
	}
	return nil
}

// parse adds the flows to cfg, and returns their outputs.
func (f *flowFlags) parse(cfg *daemon.Config) (outputs []output.Spec, err error) {
	if f.checksums != "verify" && f.checksums != "ignore" {
		return nil, usagef("--checksums %q must be verify or ignore", f.checksums)
	}
	cfg.Engine.IgnoreChecksums = f.checksums == "ignore"
	cfg.Engine.Overlap = engine.Overlap(f.overlap)
	if cfg.Engine.Overlap != engine.OverlapRefuse && cfg.Engine.Overlap != engine.OverlapSpecific {
		return nil, usagef("--overlap %q must be refuse or specific", f.overlap)
	}
	for _, text := range f.outputs {
		spec, err := output.Parse(text)
		if err != nil {
			return nil, usageError{err}
		}
		if !slices.Contains(outputs, spec) {
			outputs = append(outputs, spec)
		}
	}
	if len(f.rules) > classify.MaxFlows {
		return nil, usagef("--flow is given %d times, and the limit is %d flows", len(f.rules), classify.MaxFlows)
	}
	for _, text := range f.rules {
		rule, err := flow.Parse(text)
		if err != nil {
			return nil, usageError{err}
		}
		cfg.Flows = append(cfg.Flows, daemon.Flow{Name: rule.String(), Rule: rule, Outputs: outputs})
	}
	return outputs, nil
}

// engineFlags choose and tune a back end.
type engineFlags struct {
	flags                       *pflag.FlagSet
	cfg                         engine.Config
	interfaces                  []string
	cpus, rssKey, receiveBuffer string
}

func (f *engineFlags) register(flags *pflag.FlagSet) {
	f.flags = flags
	flags.StringArrayVar(&f.interfaces, "interface", nil, "network `interface` (repeatable); without one, sockets on every address")
	flags.StringVar((*string)(&f.cfg.Backend), "backend", "auto", "`name` of the back end: auto, mlx5, afxdp, socket, memif or portable")
	flags.IntVar(&f.cfg.Tiles, "tiles", 0, "`number` of polling threads (default 1, or one for each of --cpus)")
	flags.StringVar(&f.cpus, "cpus", "", "`list` of CPUs to pin the tiles to, such as 2,4-7 (default: near the card)")
	flags.IntVar(&f.cfg.RingSize, "ring-size", 4096, "`frames` in each receive ring: a power of two from 64 to 32768")
	flags.StringVar(&f.receiveBuffer, "receive-buffer", "", "`size` of each kernel socket's receive buffer (default 16MiB)")
	flags.BoolVar(&f.cfg.AlwaysSpin, "always-spin", false, "never let an idle tile sleep")
	flags.BoolVar(&f.cfg.Promiscuous, "promiscuous", false, "also take traffic addressed to other hosts, as on a mirror port")
	flags.StringVar(&f.rssKey, "rss-key", "", "mlx5 Toeplitz key, as 40 bytes in `hex` (default: random)")
	flags.StringVar(&f.cfg.XDP.Mode, "xdp-mode", "", "AF_XDP `mode`: zerocopy, copy or generic (default: the first that works)")
	flags.BoolVar(&f.cfg.XDP.BusyPoll, "busy-poll", false, "AF_XDP: run the driver from the tiles rather than from interrupts")
}

func (f *engineFlags) config() (engine.Config, error) {
	cfg, err := f.parse()
	if err != nil {
		return cfg, err
	}
	return cfg, cfg.Validate()
}

// parse leaves out the checks between flags, which a file may yet satisfy.
func (f *engineFlags) parse() (cfg engine.Config, err error) {
	cfg = f.cfg
	for _, name := range f.interfaces {
		if cfg.Interface == "" {
			cfg.Interface = name
		} else if name != "" {
			cfg.Interfaces = append(cfg.Interfaces, name)
		}
	}
	if f.flags.Changed("tiles") && cfg.Tiles < 1 {
		return cfg, usagef("--tiles is %d and must be at least 1", cfg.Tiles)
	}
	if f.cpus != "" {
		if cfg.CPUs, err = affinity.ParseList(f.cpus); err != nil {
			return cfg, usagef("--cpus: %w", err)
		}
	}
	if f.rssKey != "" {
		cfg.RSSKey = new(rss.Key)
		if err := cfg.RSSKey.UnmarshalText([]byte(f.rssKey)); err != nil {
			return cfg, usagef("--rss-key: %w", err)
		}
	}
	if f.receiveBuffer != "" {
		if cfg.ReceiveBuffer, err = config.ParseBuffer(f.receiveBuffer); err != nil {
			return cfg, usagef("--receive-buffer: %w", err)
		}
	}
	return cfg, nil
}

// serviceFlags are those of the commands that run for a while.
type serviceFlags struct {
	metrics  string
	duration time.Duration
}

func (f *serviceFlags) register(flags *pflag.FlagSet, duration time.Duration) {
	flags.StringVar(&f.metrics, "metrics", "", "serve /metrics, /healthz and /readyz on this `address`; :PORT is on loopback")
	flags.DurationVar(&f.duration, "duration", duration, "stop after this `time`, such as 30s; 0 runs until SIGINT or SIGTERM")
}

func (f *serviceFlags) apply(cfg *daemon.Config) (err error) {
	if f.duration < 0 {
		return usagef("--duration is %v and must not be negative", f.duration)
	}
	if f.metrics != "" {
		if cfg.Metrics, err = daemon.ListenAddress(f.metrics); err != nil {
			return usageError{err}
		}
	}
	return nil
}

func (f *serviceFlags) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	if f.duration == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, f.duration)
}

// makeRoomFor raises GOMAXPROCS, so that spinning tiles leave threads for the other goroutines.
func makeRoomFor(cfg engine.Config) {
	if need := max(cfg.Tiles, len(cfg.CPUs), 1) + 2; os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) < need {
		runtime.GOMAXPROCS(need)
	}
}
