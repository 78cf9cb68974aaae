package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/config"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
)

type runFlags struct {
	configFlags
	summary summaryFile
}

func (a *app) runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Receive flows and send them to outputs",
		Long: "Run receives flows and sends them to outputs, until SIGINT or SIGTERM. On SIGHUP it applies the\n" +
			"file's flows and outputs again. --flow replaces all of the file's flows, and --output replaces\n" +
			"the outputs of every flow.",
		Example: "  millrace run --flow udp:9000 --output json\n" +
			"  millrace run --interface eth0 --tiles 4 --flow udp:2055 --flow gre/udp:9001 --metrics :9464\n" +
			"  millrace run --config /etc/millrace/millrace.toml --user millrace",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.run(cmd.Context(), &f) },
	}
	f.register(cmd.Flags())
	f.summary.register(cmd.Flags())
	return cmd
}

func (a *app) run(ctx context.Context, f *runFlags) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP) // until the process ends, so that it cannot cut the drain short
	signal.Ignore(syscall.SIGPIPE)         // a reader that goes away costs only its own output
	cfg, err := f.load()
	if err = errors.Join(err, f.summary.check()); err != nil {
		return err
	}
	cfg.Env = output.Env{Stdout: a.stdout, Log: a.log}
	makeRoomFor(cfg.Engine)
	d, err := daemon.Start(cfg)
	if err != nil {
		return err
	}
	if err := f.checkAccess(cfg); err != nil {
		return errors.Join(err, d.Stop())
	}
	ctx, cancel := f.service.limit(ctx)
	defer cancel()
	for ctx.Err() == nil {
		a.notify(systemd.SdNotifyReady)
		select {
		case <-hangups:
			a.reload(d, f, cfg)
		case <-ctx.Done():
		}
	}
	a.notify(systemd.SdNotifyStopping)
	summary, err := a.stop(d)
	return errors.Join(err, writeSummary(f.summary, a.stdout, summary))
}

// checkAccess finds out now whether the new user can reach the files of later.
func (f *runFlags) checkAccess(cfg daemon.Config) error {
	if cfg.User == nil {
		return nil
	}
	err := f.summary.check()
	if denied := unix.Access(f.path, unix.R_OK); denied == unix.EACCES {
		err = usagef("--config %s: %w, so it could not be reloaded; let that user read it", f.path, denied)
	}
	if err != nil {
		return fmt.Errorf("as user %s: %w", cfg.User.Name, err)
	}
	return nil
}

func (a *app) reload(d *daemon.Daemon, f *runFlags, running daemon.Config) {
	if f.path == "" {
		a.log.Info("SIGHUP changes nothing without --config")
		return
	}
	a.notify(systemd.SdNotifyReloading + "\n" + systemd.SdNotifyMonotonicUsec())
	_ = d.Reload(func() ([]daemon.Flow, []string, error) { // which logs its failure
		if info, err := os.Stat(f.path); err == nil && !info.Mode().IsRegular() {
			return nil, nil, fmt.Errorf("%s is not a regular file, so it cannot be read again", f.path)
		}
		cfg, err := f.load()
		return cfg.Flows, config.NeedRestart(running, cfg), err
	})
}

// notify does nothing unless a service manager has set NOTIFY_SOCKET.
func (a *app) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		a.log.Warn("could not notify the service manager", zap.Error(err))
	}
}
