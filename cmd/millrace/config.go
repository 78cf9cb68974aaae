package main

import (
	"errors"

	"github.com/spf13/pflag"

	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/privilege"
	"github.com/millrace-io/millrace/internal/app/socketfile"
	"github.com/millrace-io/millrace/internal/app/sources"
)

// configFlags name a file, and override it.
type configFlags struct {
	path, user string
	control    string
	maxSources int
	pprof      bool
	engine     engineFlags
	flows      flowFlags
	service    serviceFlags
}

func (f *configFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.path, "config", "", "read this TOML `file`, and again on SIGHUP; other flags override it")
	flags.StringVar(&f.user, "user", "", "after start, become this `user` (or UID:GID) and drop capabilities")
	flags.BoolVar(&f.pprof, "pprof", false, "also serve Go's profiles under /debug/pprof/, on the --metrics address")
	flags.StringVar(&f.control, "control", "", "answer commands such as sources on a Unix socket at this `path`")
	flags.IntVar(&f.maxSources, "max-sources", sources.DefaultSize, "with --control, the `number` of sources that each tile can track; 0 tracks none")
	f.engine.register(flags)
	f.flows.register(flags)
	f.service.register(flags, 0)
}

// load reads the file anew each time.
func (f *configFlags) load() (cfg daemon.Config, err error) {
	flags := config.Flags{Given: f.engine.flags.Changed, Values: daemon.Config{Pprof: f.pprof, Control: f.control, MaxSources: f.maxSources}}
	if flags.Given("config") && f.path == "" {
		return cfg, usagef("--config is empty; name a file")
	}
	if flags.Values.Engine, err = f.engine.parse(); err != nil {
		return cfg, err
	}
	if f.control != "" {
		if err := socketfile.CheckPath(f.control); err != nil {
			return cfg, usagef("--control: %w", err)
		}
	}
	if f.user != "" {
		if flags.Values.User, err = privilege.Lookup(f.user); err != nil {
			return cfg, usagef("--user: %w", err)
		}
	}
	flags.Outputs, err = f.flows.parse(&flags.Values)
	if err = errors.Join(err, f.service.apply(&flags.Values)); err != nil {
		return cfg, err
	}
	if cfg, err = config.Load(f.path, flags); err != nil {
		return cfg, usageError{err}
	}
	cfg.Reloadable = f.path != ""
	return cfg, nil
}
