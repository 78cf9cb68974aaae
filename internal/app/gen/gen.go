// Package gen is the packet generator. It runs on an engine's tiles, each of
// which writes its share of the flows straight into its send ring, and takes
// the replies.
package gen

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/tile"
)

// Source ports come from this range.
const firstPort, portCount = 32768, 32768

// The most ports to listen on, and the most when nothing requires it. An engine
// takes longer to add each flow than the one before.
const maxListeners, maxIdleListeners = 4096, 256

// A Generator sends one kind of traffic, in one run at a time.
type Generator struct {
	Engine *engine.Engine
	// Reason says why the engine has its back end.
	Reason string

	cfg      Config
	spec     header.Spec
	offloads sendring.Offload
	clock    clock
	workers  []*worker // by tile
	senders  []*worker // those that have flows
	nextPort int
	// listening says that every source port takes replies.
	listening bool
	replies   stamp.Tracker
}

// Open starts an engine and finds the way to the target. The generator must be closed.
func Open(ctx context.Context, cfg Config) (_ *Generator, err error) {
	if err := errors.Join(cfg.validate(), cfg.Engine.Validate()); err != nil {
		return nil, err
	}
	g := &Generator{cfg: cfg, clock: newClock(), nextPort: rand.IntN(portCount)}
	if g.spec, err = cfg.addresses(); err != nil {
		return nil, err
	}
	if to := cfg.nextAddress(); cmp.Or(cfg.Engine.Backend, engine.Auto) == engine.Auto && (to.IsLoopback() || to == g.outerSource()) {
		cfg.Engine.Backend, g.Reason = engine.Socket, "the target is this host, which only sockets reach"
	}
	if g.Engine, err = engine.Open(cfg.Engine); err != nil {
		return nil, err
	}
	g.Reason = cmp.Or(g.Reason, g.Engine.Info().Reason)
	if err := g.prepare(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// Close stops the engine, whose counts are then final.
func (g *Generator) Close() error { return g.Engine.Close() }

// Flows returns the number of flows.
func (g *Generator) Flows() int { return g.cfg.Flows }

func (g *Generator) outerSource() netip.Addr { return cmp.Or(g.spec.Tunnel.Local, g.spec.Src.Addr()) }

func (g *Generator) prepare(ctx context.Context) error {
	if err := g.startWorkers(); err != nil {
		return err
	}
	// Listening in VXLAN or Geneve takes the tunnel's port, which a receiver on
	// this host would need.
	mayListen := g.cfg.Echo || !g.spec.Tunnel.OverUDP()
	port, err := g.sourcePort(mayListen)
	if err != nil {
		return err
	}
	bypass, maxPayload := g.Engine.Info().Backend != engine.Socket, g.spec.MaxPayload(maxIPPacket)
	g.senders = g.workers
	if bypass {
		if maxPayload, err = g.resolve(ctx, port); err != nil {
			return err
		}
	}
	sizes, err := g.cfg.sizes(&g.spec, maxPayload)
	if err != nil {
		return err
	}
	g.cfg.Flows = cmp.Or(g.cfg.Flows, len(g.senders))
	g.senders = g.senders[:min(len(g.senders), g.cfg.Flows)]
	for _, w := range g.senders {
		w.writer = newWriter(g.spec, sizes, g.offloads, !bypass)
	}
	// A plain datagram leaves the kernel only from a port that has a socket.
	g.listening = g.cfg.Echo || mayListen && g.cfg.Flows <= maxIdleListeners || !bypass && g.cfg.Tunnel.Kind == flow.NoTunnel
	if g.listening && g.cfg.Flows > maxListeners {
		return invalid("flows is %d, and can be over %d only on mlx5 or afxdp, or in a tunnel, and with no echo", g.cfg.Flows, maxListeners)
	}
	if err := g.addStreams(ctx, port); err != nil {
		return err
	}
	onTiles(g.senders, func(_ int, w *worker) {
		if r := w.tile.Sender().Ring(); r != nil {
			w.pack(r)
		}
	})
	return nil
}

func (g *Generator) addStreams(ctx context.Context, port uint16) (err error) {
	firstID := rand.Uint32()
	for i := range g.cfg.Flows {
		if i > 0 {
			port, err = g.sourcePort(g.listening)
		}
		if err != nil {
			return err
		} else if ctx.Err() != nil {
			return fmt.Errorf("stopped after taking %d of %d source ports", i, g.cfg.Flows)
		}
		g.senders[i%len(g.senders)].addStream(firstID+uint32(i), port)
	}
	return nil
}

// startWorkers puts a worker on each tile.
func (g *Generator) startWorkers() error {
	if err := g.Engine.Start(); err != nil {
		return err
	}
	for _, t := range seam.Tiles(g.Engine) {
		g.workers = append(g.workers, &worker{tile: t, clock: g.clock, recorder: stamp.Recorder{Tracker: &g.replies}})
	}
	onTiles(g.workers, func(_ int, w *worker) { w.tile.SetProducer(w) })
	return nil
}

func (g *Generator) takePort() uint16 {
	g.nextPort = (g.nextPort + 1) % portCount
	if port := uint16(firstPort + g.nextPort); port != g.cfg.To.Port() {
		return port
	}
	return g.takePort()
}

func (g *Generator) sourcePort(listen bool) (uint16, error) {
	if listen {
		return g.listen()
	}
	return g.takePort(), nil
}

// listen takes the next source port that is free.
func (g *Generator) listen() (port uint16, err error) {
	const attempts = 100
	cfg := engine.FlowConfig{NewHandler: func(id int) tile.Handler { return g.workers[id].receive }}
	cfg.Rule = g.cfg.Tunnel.rule()
	cfg.Rule.Addr = g.spec.Src.Addr()
	for range attempts {
		cfg.Rule.Port = g.takePort()
		if _, err = g.Engine.AddFlow(cfg); !errors.Is(err, engine.ErrInUse) {
			break
		}
	}
	if errors.Is(err, engine.ErrInUse) && g.spec.Tunnel.OverUDP() {
		return 0, fmt.Errorf("replies in %v come to the tunnel's own port, so the target must be another host: %w", cfg.Rule.Tunnel, err)
	}
	if err != nil {
		return 0, fmt.Errorf("taking a source port: %w", err)
	}
	return cfg.Rule.Port, nil
}

// resolve finds the tiles that have rings, and completes the headers.
func (g *Generator) resolve(ctx context.Context, port uint16) (maxPayload int, err error) {
	var router *route.Router
	var room int
	g.senders = nil
	for _, w := range g.workers {
		<-w.tile.Do(func() {
			if s := w.tile.Sender(); s.Router() != nil {
				g.senders, router = append(g.senders, w), s.Router()
				room, g.offloads = s.Ring().Room, s.Ring().Offloads
			}
		})
	}
	if router == nil {
		return 0, errors.New("the kernel's routes cannot be read for this interface; use the socket back end")
	}
	spec, maxPayload, err := router.Resolve(ctx, netip.AddrPortFrom(g.outerSource(), port), netip.AddrPortFrom(g.cfg.nextAddress(), g.cfg.To.Port()))
	if err != nil {
		return 0, err
	}
	if t := &g.cfg.Tunnel; t.Kind != flow.NoTunnel {
		if spec.Tunnel.Remote.IsValid() {
			return 0, fmt.Errorf("the route to %v already leads through a GRE device, and tunnels cannot be nested; leave out --%v", t.Remote, t.Kind)
		}
		mtu := maxPayload - spec.MaxPayload(0)
		spec.Src, spec.Dst, spec.Tunnel = g.spec.Src, g.spec.Dst, g.spec.Tunnel
		maxPayload = spec.MaxPayload(mtu)
	}
	g.spec = spec
	var t header.Template
	t.Set(&spec)
	return min(maxPayload, room-t.Size()), nil
}

// onTiles runs a command on each worker's tile, and waits for all.
func onTiles(workers []*worker, command func(i int, w *worker)) {
	var done []<-chan struct{}
	for i, w := range workers {
		done = append(done, w.tile.Do(func() { command(i, w) }))
	}
	for _, d := range done {
		<-d
	}
}
