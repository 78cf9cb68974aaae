package engine

import (
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/millrace-io/millrace/internal/seam"
)

// Info says how an engine moves packets. With several interfaces, Backend, Reason,
// Interface, Device and Features describe the first, and Ports has them all.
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

	// Ports has the interfaces in the order of the configuration. It is empty if
	// that names none.
	Ports []PortInfo
}

// PortInfo describes one interface. Its fields are like those of Info.
type PortInfo struct {
	Interface string
	Backend   Backend
	Reason    string
	Device    string
	Features  map[string]string
}

// Info returns the engine's back ends and what they negotiated. It never waits.
func (e *Engine) Info() Info {
	info := Info{Simulated: len(seam.OptionsOf(&e.cfg).Cards) > 0, Tiles: e.cfg.Tiles, CPUs: slices.Clone(e.cpus), Warnings: e.warnings.all()}
	if e.sockets != nil {
		_, info.ReceiveBuffer = e.sockets.Buffer()
	}
	for _, d := range e.devices {
		info.Ports = append(info.Ports, d.describe())
	}
	first := e.firstPort()
	info.Backend, info.Reason, info.Interface, info.Device, info.Features = first.Backend, first.Reason, first.Interface, first.Device, first.Features
	return info
}

func (e *Engine) firstPort() PortInfo {
	if len(e.devices) > 0 {
		return e.devices[0].describe()
	}
	p := PortInfo{Features: maps.Clone(e.sockets.features)}
	p.Backend, p.Reason = e.platform.backend(e.cfg.Backend)
	if p.Backend == Auto {
		p.Backend, p.Reason = Socket, "no interface was named, which mlx5 and afxdp need"
	}
	return p
}

func (d *device) describe() PortInfo {
	info := *d.info.Load()
	if !d.backend.bypasses() {
		info.Device, info.Features = d.name, d.engine.sockets.features
	}
	return PortInfo{d.name, d.backend, d.reason, info.Device, maps.Clone(info.Features)}
}

func (e *Engine) logChoices() {
	ports := e.Info().Ports
	if len(ports) == 0 {
		ports = []PortInfo{e.firstPort()}
	}
	for _, p := range ports {
		e.cfg.Logger.Info("engine open", "backend", string(p.Backend), "reason", p.Reason, "interface", p.Interface,
			"tiles", e.cfg.Tiles, "cpus", e.cpus, "features", p.Features)
	}
}

// warnings are logged once each, and kept for Info.
type warnings struct {
	log *slog.Logger

	mu   sync.Mutex
	list []string
}

func (w *warnings) add(texts ...string) {
	for _, text := range texts {
		w.mu.Lock()
		known := slices.Contains(w.list, text)
		if !known {
			w.list = append(w.list, text)
		}
		w.mu.Unlock()
		if !known {
			w.log.Warn(text)
		}
	}
}

func (w *warnings) all() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.list)
}
