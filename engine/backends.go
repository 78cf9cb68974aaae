package engine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/afxdp"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/rss"
)

// Info says how an engine moves packets.
type Info struct {
	// Backend is the one in use, never Auto.
	Backend Backend
	// Reason says why, and what stood in the way of each faster one.
	Reason    string
	Interface string
	// Device is the RDMA device, such as "mlx5_0", on the mlx5 back end.
	Device string
	// Simulated is set if the card is millrace's software model of one.
	Simulated bool

	Tiles int
	// CPUs holds each tile's CPU, or nothing if they are not pinned.
	CPUs []int
	// ReceiveBuffer is the bytes that the kernel granted each socket.
	ReceiveBuffer int
	// Features holds what the back end negotiated. It is meant for people: the
	// keys differ between back ends and may change.
	Features map[string]string
	// Warnings say what works less well than it could, and the fix.
	Warnings []string
}

// Info returns the engine's back end and what it negotiated.
func (e *Engine) Info() Info {
	e.mu.Lock()
	defer e.mu.Unlock()
	info := e.info
	info.CPUs, info.Features, info.Warnings = slices.Clone(info.CPUs), maps.Clone(info.Features), slices.Clone(info.Warnings)
	return info
}

func (e *Engine) openBackend() error {
	c := &e.cfg
	e.info = Info{Interface: c.Interface, Tiles: c.Tiles, Features: map[string]string{}}
	e.devices = backend.Config{
		Interface: c.Interface, Tiles: c.Tiles, RingSize: c.RingSize, SendSize: c.SendRingSize, Spares: c.KeepLimit,
		Key: rss.RandomKey(), Report: e.events.report,
	}
	e.system = sys.Linux{}
	if cards := seam.OptionsOf(c).Cards; len(cards) > 0 {
		e.system, e.info.Simulated = cards[0].Kernel(), true
	}
	e.devices.Host = host.NewMonitor(e.system)
	e.resources.Push(e.devices.Host.Close)
	if c.RSSKey != nil {
		e.devices.Key = *c.RSSKey
	}
	if c.IgnoreChecksums {
		e.devices.Trust = packet.TrustAll
	}
	if c.Interface != "" { // a misspelt name is no reason to fall back
		if _, _, err := e.findInterface(); err != nil {
			return err
		}
	}
	if err := e.choose(); err != nil {
		return err
	}
	if e.info.Simulated {
		e.info.Reason = "the card is simulated"
		return nil
	}
	kernel, err := socket.Open(e.devices, socket.Options{Companion: e.bypass != nil, ReceiveBuffer: c.ReceiveBuffer, GRO: c.GRO})
	if err != nil {
		return fmt.Errorf("socket: %w", err)
	}
	_, e.info.ReceiveBuffer = kernel.Buffer()
	if e.kernel = kernel; e.bypass == nil {
		e.describe(kernel)
	}
	return nil
}

func (e *Engine) choose() (err error) {
	asked := e.cfg.Backend
	if e.info.Simulated {
		asked = MLX5
	}
	if asked != Auto {
		e.info.Backend, e.info.Reason = asked, "asked for by name"
		if asked != Socket {
			err = e.openBypass(asked)
		}
		return err
	}
	if e.cfg.Interface == "" {
		e.info.Backend, e.info.Reason = Socket, "no interface was named, which mlx5 and afxdp need"
		return nil
	}
	var obstacles []string
	for _, b := range []Backend{MLX5, AFXDP} {
		if err = e.openBypass(b); err == nil {
			break
		}
		obstacles = append(obstacles, "not "+strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	if e.info.Reason = strings.Join(obstacles, "; "); len(obstacles) == 0 {
		e.info.Reason = "the interface is a ConnectX port"
	}
	if err != nil && e.cfg.Promiscuous {
		return errors.New("promiscuous needs the mlx5 or afxdp backend: " + e.info.Reason)
	} else if err != nil {
		e.info.Backend = Socket
	}
	return nil
}

func (e *Engine) openBypass(b Backend) (err error) {
	var d backend.Device
	if b == MLX5 {
		d, err = mlx5.Open(e.system, e.devices, mlx5.Options(e.cfg.MLX5))
	} else {
		d, err = afxdp.Open(e.devices, afxdp.Options{Mode: e.cfg.XDP.Mode, BusyPoll: e.cfg.XDP.BusyPoll})
	}
	if err != nil {
		return fmt.Errorf("%s: %w", b, err)
	}
	e.bypass, e.info.Backend = d, b
	e.describe(d)
	if !e.info.Simulated {
		if e.router, err = route.Open(cmp.Or(d.Info().Netdev, e.cfg.Interface), e.cfg.Interface); err != nil {
			e.warn("all but replies are sent through the kernel: " + err.Error())
		}
	}
	return nil
}

func (e *Engine) describe(d backend.Device) {
	info := d.Info()
	e.info.Device = info.Device
	maps.Copy(e.info.Features, info.Features)
	e.noteWarnings(d)
}

func (e *Engine) noteWarnings(d backend.Device) {
	for _, w := range d.Info().Warnings {
		e.warn(w)
	}
}

func (e *Engine) warn(warning string) {
	if !slices.Contains(e.info.Warnings, warning) {
		e.info.Warnings = append(e.info.Warnings, warning)
		e.cfg.Logger.Warn(warning)
	}
}

func (e *Engine) logChoice() {
	info := e.Info()
	e.cfg.Logger.Info("engine open", "backend", string(info.Backend), "reason", info.Reason, "interface", info.Interface,
		"tiles", info.Tiles, "cpus", info.CPUs, "features", info.Features)
}
