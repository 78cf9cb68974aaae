package daemon

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/privilege"
)

// asUser runs the rest of the start as cfg.User. So its files are that user's,
// and a folder that it cannot write to fails now, not at the first rotation.
func (d *Daemon) asUser(cfg Config, start func() error) error {
	if cfg.User == nil {
		return start()
	}
	keep := neededCapabilities(cfg, d.Engine.Info().Backend)
	if err := cfg.User.Become(keep | privilege.NetBindService | privilege.NetRaw | privilege.NetAdmin); err != nil {
		return err
	}
	if err := start(); err != nil {
		return fmt.Errorf("as user %s: %w", cfg.User.Name, err)
	}
	kept, err := privilege.Limit(keep)
	if d.unprivileged = true; err == nil {
		d.log.Info("dropped privileges", zap.String("user", cfg.User.Name), zap.Stringer("kept", kept))
	}
	return err
}

// neededCapabilities returns those for reloading, and for reopening a lost device.
func neededCapabilities(cfg Config, backend engine.Backend) (keep privilege.Set) {
	if backend != engine.Socket {
		keep |= privilege.NetRaw | privilege.NetAdmin
		if memlock := new(unix.Rlimit); unix.Getrlimit(unix.RLIMIT_MEMLOCK, memlock) != nil || memlock.Cur != unix.RLIM_INFINITY {
			keep |= privilege.IPCLock
		}
	}
	if backend == engine.AFXDP {
		keep |= privilege.BPF
	}
	if !cfg.Reloadable {
		return keep
	}
	keep |= privilege.NetBindService
	if slices.ContainsFunc(cfg.Flows, needsRawSocket) {
		keep |= privilege.NetRaw
	}
	const defaultReceiveBuffer = 16 << 20
	if receiveBufferLimit() < cmp.Or(cfg.Engine.ReceiveBuffer, defaultReceiveBuffer) {
		keep |= privilege.NetAdmin // or a new flow's sockets would be smaller than the others
	}
	return keep
}

func needsRawSocket(f Flow) bool {
	return f.Rule.Tunnel != flow.NoTunnel || slices.ContainsFunc(f.Outputs, output.Spec.NeedsNetRaw)
}

// receiveBufferLimit returns 0 where the limit cannot be read.
func receiveBufferLimit() int {
	text, _ := os.ReadFile("/proc/sys/net/core/rmem_max")
	limit, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return limit
}
