package main

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/internal/app/gen"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
)

type genFlags struct {
	flags   *pflag.FlagSet
	engine  engineFlags
	summary summaryFile

	to, from, gre, rate string
	cfg                 gen.Config
	plan                gen.Plan
	search              bool
}

func (f *genFlags) register(flags *pflag.FlagSet) {
	f.flags = flags
	flags.StringVar(&f.to, "to", "", "the target, as `ADDR:PORT` or [ADDR]:PORT (required)")
	flags.StringVar(&f.from, "from", "", "source `address` (default: the kernel's choice)")
	flags.StringVar(&f.gre, "gre", "", "wrap the datagrams in GRE, sent to this outer `address`")
	flags.StringVar(&f.rate, "rate", "0", "`packets` a second, such as 500, 150k or 14.88M; 0 is as fast as possible")
	flags.Uint64Var(&f.plan.Count, "count", 0, "stop after this `number` of packets; 0 is no limit")
	flags.DurationVar(&f.plan.Duration, "duration", 0, "stop after this `time`; 0 runs until SIGINT or SIGTERM")
	flags.IntVar(&f.cfg.Size, "size", stamp.Size, "`bytes` of UDP payload; 18 makes a 60-byte frame")
	flags.BoolVar(&f.cfg.IMIX, "imix", false, "mix frames of 60, 590 and 1514 bytes, 7 to 4 to 1")
	flags.IntVar(&f.cfg.Flows, "flows", 0, "`number` of source ports (default: one for each tile)")
	flags.BoolVar(&f.cfg.Echo, "latency", false, "expect the target to echo: wait for the last replies, and fail if there are none")
	flags.BoolVar(&f.search, "search", false, "find the highest rate, up to --rate, at which the target echoes everything;\neach trial lasts --duration, by default 1s")
	f.engine.register(flags)
	f.summary.register(flags)
}

func (f *genFlags) read() (cfg gen.Config, plan gen.Plan, err error) {
	cfg, plan = f.cfg, f.plan
	cfg.Echo = cfg.Echo || f.search
	switch {
	case f.to == "":
		return cfg, plan, usagef("there is no default target; name one, as in --to 127.0.0.1:9000")
	case plan.Duration < 0:
		return cfg, plan, usagef("--duration is %v and must not be negative", plan.Duration)
	case f.flags.Changed("flows") && cfg.Flows < 1:
		return cfg, plan, usagef("--flows is %d and must be from 1 to %d", cfg.Flows, gen.MaxFlows)
	case f.flags.Changed("size") && cfg.IMIX:
		return cfg, plan, usagef("--imix sets the sizes; leave out --size")
	case f.search && plan.Count != 0:
		return cfg, plan, usagef("--search runs each trial for --duration; leave out --count")
	}
	if cfg.To, err = netip.ParseAddrPort(f.to); err != nil {
		return cfg, plan, usagef("--to %q must be an IP address and a port, such as 127.0.0.1:9000 or [::1]:9000", f.to)
	}
	cfg.To = netip.AddrPortFrom(cfg.To.Addr().Unmap(), cfg.To.Port())
	if cfg.From, err = optionalAddr("from", f.from); err != nil {
		return cfg, plan, err
	}
	if cfg.GRE, err = optionalAddr("gre", f.gre); err != nil {
		return cfg, plan, err
	}
	if plan.Rate, err = parseRate(f.rate); err != nil {
		return cfg, plan, usageError{err}
	}
	if cfg.Engine, err = f.engine.config(); err != nil {
		return cfg, plan, err
	}
	return cfg, plan, f.summary.check()
}

func optionalAddr(flag, text string) (addr netip.Addr, err error) {
	if addr.UnmarshalText([]byte(text)) != nil {
		return addr, usagef("--%s %q must be an IP address, with no port", flag, text)
	}
	return addr.Unmap(), nil
}

func parseRate(text string) (uint64, error) {
	number := text
	if last := len(text) - 1; last > 0 {
		if exponent, ok := map[byte]string{'k': "e3", 'K': "e3", 'M': "e6"}[text[last]]; ok {
			number = text[:last] + exponent
		}
	}
	rate, err := strconv.ParseFloat(number, 64)
	if err != nil || rate < 0 || rate > float64(gen.MaxRate) || rate != math.Trunc(rate) {
		return 0, fmt.Errorf("--rate %q must be a whole number of packets a second up to 1000M, such as 500, 150k or 14.88M", text)
	}
	return uint64(rate), nil
}
