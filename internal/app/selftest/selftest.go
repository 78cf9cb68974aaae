// Package selftest checks the mlx5 driver against a card, with frames that the
// port sends to itself, or that a second port sends to it.
package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
)

const (
	timeLimit      = 2 * time.Minute
	defaultTimeout = 2 * time.Second

	emulatedBoard = "EMULATED" // the card of test/vm
)

// Config says what to test.
type Config struct {
	// Simulation, if set, is the software NIC that stands in for Linux and the card.
	Simulation sys.Kernel
	Interface  string
	// Peer, if set, is a ConnectX port of this host that is cabled to Interface. It
	// sends the frames, for a port that cannot hear its own.
	Peer string
	// PeerSimulation is the software NIC behind Peer, if there is a Simulation.
	PeerSimulation sys.Kernel
	Version        string        // of the program, for the report
	Timeout        time.Duration // how long to wait for a frame; 0 for the default
}

// A check returns what it found. Its error is a failure, unless it is untried.
type check struct {
	name  string
	setup setup
	run   func(*rig) (detail string, err error)
	// observes marks a question that the driver survives either answer to.
	observes bool
	// spends marks a check after which the device is not fit for another.
	spends bool
}

// A setup is a way to open the device. Checks in a row with the same one share it.
type setup struct {
	tiles int
	mlx5.Options
}

var (
	// With three tiles, a wrong index into the table cannot pass for the right one.
	threeTiles = setup{tiles: 3}
	oneTile    = setup{tiles: 1}
)

// untried says why a check could not be made.
type untried string

func (u untried) Error() string { return string(u) }

var errNoLoopback = errors.New("a frame sent to the port's own address did not come back; " +
	"see that the link is up, and that the card's firmware and any virtual switch allow local loopback; " +
	"a port in switchdev mode has none, so cable it to another and name that with --peer")

var errNoCable = errors.New("a frame from the peer did not arrive; see that both links are up, and that the ports are cabled to each other")

// A tester is one run.
type tester struct {
	Config
	ctx        context.Context
	kernel     sys.Kernel
	peerKernel sys.Kernel
	card       *discover.Card
	report     *Report
	probes
	rig *rig // the open device, or nil
}

// Run makes every check. It returns an error, and no report, only if the
// interface has no card that the driver can open.
func Run(ctx context.Context, cfg Config) (*Report, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, timeLimit, fmt.Errorf("the limit of %v has passed", timeLimit))
	defer cancel()
	cfg.Timeout = cmp.Or(cfg.Timeout, defaultTimeout)
	var kernel sys.Kernel = sys.Linux{}
	if cfg.Simulation != nil {
		kernel = cfg.Simulation
	}
	host, err := discover.Scan(kernel)
	if err != nil {
		return nil, err
	}
	t := &tester{Config: cfg, ctx: ctx, kernel: kernel}
	if t.card, err = host.Find(cfg.Interface); err != nil {
		return nil, err
	}
	sender, err := t.findSender()
	if err != nil {
		return nil, err
	}
	t.probes = newProbes(t.card.Physical.MAC, sender.Physical.MAC, host.Links)
	if t.rig, err = t.open(threeTiles); err != nil {
		return nil, err
	}
	t.describe()
	t.runAll(slices.Concat(
		[]check{{name: "loopback", setup: threeTiles, run: checkLoopback}},
		steeringChecks(), fragmentChecks(), counterChecks(), rssChecks(), checksumChecks(), parsingChecks(), clockChecks(), fastPathChecks(), recoveryChecks(), overrunChecks(),
	))
	return t.report, nil
}

func (t *tester) findSender() (*discover.Card, error) {
	if t.Peer == "" {
		return t.card, nil
	}
	t.peerKernel = cmp.Or(t.PeerSimulation, t.kernel)
	host, err := discover.Scan(t.peerKernel)
	if err != nil {
		return nil, err
	}
	peer, err := host.Find(t.Peer)
	if err != nil {
		return nil, fmt.Errorf("the peer: %w", err)
	}
	if peer.Physical.MAC == t.card.Physical.MAC {
		return nil, fmt.Errorf("%s and %s are the same port; name another as the peer, or none", t.Interface, t.Peer)
	}
	return peer, nil
}

// checkLoopback has nothing to do, as prepare has shown it.
func checkLoopback(r *rig) (string, error) {
	if r.Peer != "" {
		return "the port hears its peer's frames", nil
	}
	return "the port hears its own frames", nil
}

func (t *tester) describe() {
	var uname unix.Utsname
	_ = unix.Uname(&uname) // it fails only on a bad pointer
	board, _ := fs.ReadFile(t.kernel.Sysfs(), path.Join("class/infiniband", t.card.Port.Device, "board_id"))
	caps, info := t.rig.Caps(), t.rig.Info()
	t.report = &Report{
		Version: t.Version, Build: runtime.Version() + " " + runtime.GOOS + "/" + runtime.GOARCH, Kernel: unix.ByteSliceToString(uname.Release[:]),
		Device: info.Device, Part: fmt.Sprintf("%#04x", caps.Part), Board: strings.TrimSpace(string(board)), Firmware: caps.Firmware,
		MTU: t.card.Physical.MTU, Features: info.Features, Warnings: info.Warnings,
	}
	t.report.Simulated = t.Simulation != nil || t.report.Board == emulatedBoard
}

func (t *tester) runAll(checks []check) {
	for _, c := range checks {
		if t.ctx.Err() != nil {
			t.report.Stopped = context.Cause(t.ctx).Error()
			break
		}
		var detail string
		err := t.prepare(c.setup)
		if err == nil {
			detail, err = c.run(t.rig)
		}
		if t.ctx.Err() != nil { // its waits were cut short, so it shows nothing
			t.report.Stopped = context.Cause(t.ctx).Error()
			break
		}
		result := resultOf(c, detail, err)
		t.report.Results = append(t.report.Results, result)
		if errors.Is(err, errNoLoopback) {
			t.report.Stopped = "without loopback, more frames could leave on the wire"
			break
		}
		if errors.Is(err, errNoCable) {
			t.report.Stopped = "the peer's frames may be going elsewhere"
			break
		}
		if c.spends || result.Status == Fail {
			t.close()
		}
	}
	t.close()
}

func resultOf(c check, detail string, err error) Result {
	switch {
	case errors.As(err, new(untried)):
		return Result{c.name, Untried, err.Error()}
	case err != nil:
		return Result{c.name, Fail, err.Error()}
	case c.observes:
		return Result{c.name, Observed, detail}
	}
	return Result{c.name, Pass, detail}
}

// prepare leaves a device open that has heard one frame of its own.
func (t *tester) prepare(s setup) (err error) {
	if t.rig != nil && t.rig.setup != s {
		t.close()
	}
	if t.rig == nil {
		if t.rig, err = t.open(s); err != nil {
			return err
		}
	}
	if err := t.rig.steer("udp:9000"); err != nil || t.rig.heard {
		return err
	}
	t.rig.heard = t.rig.one(t.frame(plain4)).came
	switch {
	case t.rig.heard:
		return nil
	case t.Peer != "":
		return errNoCable
	}
	return errNoLoopback
}

func (t *tester) close() {
	if t.rig == nil {
		return
	}
	if err := t.rig.closeDevices(); err != nil {
		t.report.Results = append(t.report.Results, Result{"close", Fail, err.Error()})
	}
	t.rig = nil
}
