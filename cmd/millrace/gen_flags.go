package main

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/gen"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/app/units"
)

type genFlags struct {
	flags   *pflag.FlagSet
	engine  engineFlags
	summary summaryFile

	to, from, rate               string
	gre, vxlan, geneve, innerMAC string
	cfg                          gen.Config
	plan                         gen.Plan
	search                       bool
}

func (f *genFlags) register(flags *pflag.FlagSet) {
	f.flags = flags
	flags.StringVar(&f.to, "to", "", "the target, as `ADDR:PORT` or [ADDR]:PORT (required)")
	flags.StringVar(&f.from, "from", "", "source `address` (default: the kernel's choice)")
	flags.StringVar(&f.gre, "gre", "", "wrap the datagrams in GRE, sent to this outer `address`")
	flags.StringVar(&f.vxlan, "vxlan", "", "wrap the datagrams in VXLAN, sent to this outer `ADDR[:PORT]` (default port 4789)")
	flags.StringVar(&f.geneve, "geneve", "", "wrap the datagrams in Geneve, sent to this outer `ADDR[:PORT]` (default port 6081)")
	flags.Uint32Var(&f.cfg.Tunnel.Key, "key", 0, "the VNI or the GRE key, as a `number` (default: VNI 0, and no GRE key)")
	flags.StringVar(&f.innerMAC, "inner-mac", "", "destination `MAC` of the frames inside VXLAN or Geneve (default: broadcast)")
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
	if cfg.Tunnel, err = f.tunnel(); err != nil {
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

func (f *genFlags) tunnel() (t gen.Tunnel, err error) {
	t = f.cfg.Tunnel
	t.HasKey = f.flags.Changed("key")
	var remote string
	for kind, text := range map[flow.Tunnel]string{flow.GRE: f.gre, flow.VXLAN: f.vxlan, flow.Geneve: f.geneve} {
		if text == "" {
			continue
		}
		if remote != "" {
			return t, usagef("tunnels cannot be nested; give only one of --gre, --vxlan and --geneve")
		}
		t.Kind, remote = kind, text
	}
	overUDP := t.Kind == flow.VXLAN || t.Kind == flow.Geneve
	switch {
	case t.HasKey && t.Kind == flow.NoTunnel:
		return t, usagef("--key needs --gre, --vxlan or --geneve")
	case f.innerMAC != "" && !overUDP:
		return t, usagef("--inner-mac needs --vxlan or --geneve")
	case !overUDP:
		t.Remote, err = optionalAddr("gre", remote)
		return t, err
	}
	if f.innerMAC != "" {
		mac, err := net.ParseMAC(f.innerMAC)
		if err != nil || len(mac) != len(t.MAC) {
			return t, usagef("--inner-mac %q must be an Ethernet address, such as 02:00:00:00:00:01", f.innerMAC)
		}
		t.MAC = [6]byte(mac)
	}
	if both, err := netip.ParseAddrPort(remote); err == nil && both.Port() != 0 {
		t.Remote, t.Port = both.Addr().Unmap(), both.Port()
		return t, nil
	}
	addr, err := netip.ParseAddr(remote)
	if err != nil {
		return t, usagef("--%v %q must be an IP address, perhaps with a port, such as 198.18.0.2 or [fd00::2]:8472", t.Kind, remote)
	}
	t.Remote = addr.Unmap()
	return t, nil
}

func optionalAddr(flag, text string) (addr netip.Addr, err error) {
	if addr.UnmarshalText([]byte(text)) != nil {
		return addr, usagef("--%s %q must be an IP address, with no port", flag, text)
	}
	return addr.Unmap(), nil
}

func parseRate(text string) (uint64, error) {
	rate, ok := units.ParseRate(text, gen.MaxRate)
	if !ok {
		return 0, fmt.Errorf("--rate %q must be a whole number of packets a second up to 1000M, such as 500, 150k or 14.88M", text)
	}
	return rate, nil
}
