package engine

import (
	"fmt"
	"io"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/memif"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/claim"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/undo"
)

// A platform is what an engine runs on: this host, memif servers, or software NICs.
type platform interface {
	// locate returns the system calls and the monitor that serve an interface.
	locate(name string) (sys.Kernel, *host.Monitor, error)
	// backend returns the back end to use in place of one that was asked for, and why.
	backend(asked Backend) (use Backend, reason string)
	// watchFailures reports when the host cannot be read, until stop is called.
	watchFailures(report func(backend.Event)) (stop func() error)

	// Each of these may return nothing, and no error.
	openSockets(cfg backend.Config, opts socket.Options) (*socket.Device, error)
	openRouter(physical, named string, report func(error)) (*route.Router, error)
	newClaims(name string) *claim.Set
	holdPromiscuous(link host.Link) (io.Closer, error)

	close() error
}

func newPlatform(cfg *Config) platform {
	switch o := seam.OptionsOf(cfg); {
	case len(o.Cards) > 0:
		return &simulation{cards: o.Cards}
	case cfg.Backend == Memif:
		return new(sharedMemory)
	case o.Host != nil:
		return linux{monitor: o.Host, shared: true}
	}
	return linux{monitor: host.NewMonitor(host.Linux{})}
}

// linux is the running kernel.
type linux struct {
	monitor *host.Monitor
	shared  bool // someone else closes the monitor
}

func (l linux) locate(string) (sys.Kernel, *host.Monitor, error) { return sys.Linux{}, l.monitor, nil }

func (linux) backend(asked Backend) (Backend, string) { return asked, "asked for by name" }

func (l linux) watchFailures(report func(backend.Event)) (stop func() error) {
	cancel := l.monitor.Subscribe(host.Failures, func(c host.Change) {
		kind := backend.HostUnreadable
		if c.Err == nil {
			kind = backend.HostReadable
		}
		report(backend.Event{Kind: kind, Tile: -1, Err: c.Err})
	})
	return func() error {
		cancel()
		return nil
	}
}

func (l linux) openSockets(cfg backend.Config, opts socket.Options) (*socket.Device, error) {
	cfg.Host = l.monitor
	return socket.Open(cfg, opts)
}

func (l linux) openRouter(physical, named string, report func(error)) (*route.Router, error) {
	return route.New(l.monitor, physical, named, report)
}

func (linux) newClaims(name string) *claim.Set { return claim.NewSet(name) }

func (linux) holdPromiscuous(link host.Link) (io.Closer, error) { return host.HoldPromiscuous(link) }

func (l linux) close() error {
	if l.shared {
		return nil
	}
	return l.monitor.Close()
}

// A simulation is software NICs.
type simulation struct {
	stackless
	cards []seam.Card
}

func (s *simulation) locate(name string) (sys.Kernel, *host.Monitor, error) {
	for _, card := range s.cards {
		if card.Interface() == name {
			return card.Kernel(), s.monitor(card.Kernel()), nil
		}
	}
	return nil, nil, fmt.Errorf("%w: no simulated card is named %q", host.ErrNoLink, name)
}

func (*simulation) backend(Backend) (Backend, string) { return MLX5, "the card is simulated" }

// sharedMemory is memif servers.
type sharedMemory struct{ stackless }

func (s *sharedMemory) locate(path string) (sys.Kernel, *host.Monitor, error) {
	return sys.Linux{}, s.monitor(memif.Link(path)), nil
}

func (*sharedMemory) backend(Backend) (Backend, string) { return Memif, "asked for by name" }

// stackless is what platforms share whose links have no network stack behind them.
type stackless struct{ monitors undo.Stack }

func (s *stackless) monitor(source host.Source) *host.Monitor {
	m := host.NewMonitor(source)
	s.monitors.Push(m.Close)
	return m
}

func (*stackless) watchFailures(func(backend.Event)) (stop func() error) {
	return func() error { return nil }
}

func (*stackless) openSockets(backend.Config, socket.Options) (*socket.Device, error) {
	return nil, nil
}
func (*stackless) openRouter(_, _ string, _ func(error)) (*route.Router, error) { return nil, nil }
func (*stackless) newClaims(string) *claim.Set                                  { return nil }
func (*stackless) holdPromiscuous(host.Link) (io.Closer, error)                 { return nil, nil }

func (s *stackless) close() error { return s.monitors.Run() }
