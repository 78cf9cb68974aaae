package udp

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/loop"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/tile"
)

// These bound the threads that send for one destination. With keep-source each has
// a raw socket, and the kernel looks at all of those for every datagram that it receives.
const maxWriters, maxRawWriters = 8, 4

// A pool gives each source address to one of its members. It may have only one.
type pool struct {
	config    *config
	log       *zap.Logger
	splitters splitters
	roster    atomic.Pointer[roster]

	unsubscribe  func()
	closeMonitor func() error

	mu       sync.Mutex     // no handler takes it
	members  []*destination // it changes only in Prepare
	allDown  bool
	changed  bool             // the host has, since Prepare began
	choosers map[int]*chooser // by tile
}

func (c *config) Prepare(_ context.Context, env kind.Env) (kind.Output, error) {
	if c.keepSource && env.Lossless {
		return nil, errors.New("a capture holds other hosts' addresses, so replay does not send from them; leave out keep-source")
	}
	p := &pool{config: c, log: env.Log, choosers: map[int]*chooser{}, unsubscribe: func() {}, closeMonitor: func() error { return nil }}
	if env.Host == nil || env.Lossless {
		env.Loops = new(loop.Guard) // no flow listens on this host, so it is told of none
	}
	if env.Host == nil {
		env.Host = host.NewMonitor(host.Linux{})
		p.closeMonitor = sync.OnceValue(env.Host.Close)
	}
	p.splitters.monitor = env.Host
	if err := p.prepare(env); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *pool) prepare(env kind.Env) error {
	c := p.config
	if _, err := host.LinkByName(env.Host.Links(), c.link); c.link != "" && err != nil {
		// It may be so new that its notification is still on the way.
		if _, err := env.Host.Refresh(); err != nil {
			return err
		}
	}
	if c.bypass && env.Engine != nil && env.Engine.Info().Backend == engine.Socket {
		env.Log.Warn("bypass has no effect on the socket back end, so packets go by the kernel; it needs mlx5 or AF_XDP")
	}
	if c.dscp == dscpKeep && env.Engine != nil {
		if sockets := seam.PartsOf(env.Engine).Sockets; sockets != nil {
			if err := sockets.AskForTrafficClass(); err != nil {
				return fmt.Errorf("dscp=keep: %w", err)
			}
		}
	}
	p.unsubscribe = env.Host.Subscribe(host.Links|host.Routes|host.Neighbours|host.Qdiscs, p.hostChanged)
	lanes := (c.writers(env) + len(c.destinations) - 1) / len(c.destinations)
	for _, to := range c.destinations {
		own := env
		if len(c.destinations) > 1 {
			own.Log = env.Log.With(zap.String("destination", textOf(to)))
		}
		d, err := p.prepareDestination(to, own, lanes)
		if err != nil {
			return fmt.Errorf("%s: %w", textOf(to), err)
		}
		p.mu.Lock()
		p.members = append(p.members, d)
		if p.changed { // perhaps while it was reading
			d.hop.hostChanged(host.Change{Topics: host.Neighbours})
		}
		p.mu.Unlock()
	}
	p.updateRoster()
	return nil
}

func (p *pool) hostChanged(c host.Change) {
	if c.Topics&(host.Links|host.Qdiscs) != 0 {
		p.splitters.forget()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.changed = true
	for _, d := range p.members {
		d.hop.hostChanged(c)
	}
}

// writers returns how many threads an output may keep busy: the processors that
// the tiles leave, but two if there are two.
func (c *config) writers(env kind.Env) int {
	processors := runtime.GOMAXPROCS(0)
	spare := processors
	if env.Engine != nil {
		spare -= env.Engine.Info().Tiles
	}
	if c.keepSource {
		spare = min(spare, maxRawWriters)
	}
	return min(max(spare, 2), processors, maxWriters)
}

// updateRoster leaves out the members that are down, if failover is set and any is up.
func (p *pool) updateRoster() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.members) < len(p.config.destinations) {
		return // Prepare calls again
	}
	var all, up roster
	for i, d := range p.members {
		all.add(i, d.name)
		if !p.config.failover || !d.health.down.Load() {
			up.add(i, d.name)
		}
	}
	allDown := len(up.members) == 0
	if allDown && !p.allDown {
		p.log.Error("every destination is down, so each is sent its own exporters until one is up")
	}
	p.allDown = allDown
	if allDown {
		up = all
	}
	p.roster.Store(&up)
}

func (r *roster) add(member int, name string) {
	r.members = append(r.members, uint8(member))
	r.seeds = append(r.seeds, seedOf(name))
}

func (p *pool) SendsInPlace() bool { return p.config.bypass }

func (p *pool) NewHandler(flow string, tileID int) tile.Handler {
	return kind.Whole(p, kind.Feed{Flow: flow, Tile: tileID})
}

func (p *pool) NewSelectiveHandler(f kind.Feed) kind.Handler {
	if len(p.members) == 1 {
		return p.members[0].newHandler(f)
	}
	handlers := make([]kind.Handler, len(p.members))
	for i, d := range p.members {
		handlers[i] = d.newHandler(f)
	}
	c := p.chooserOf(f.Tile)
	return func(b *tile.Batch, which kind.Selection) {
		for _, member := range c.divide(p.roster.Load(), queue.Descs(b), which) {
			share := c.shares[member]
			c.shares[member] = 0
			handlers[member](b, share)
		}
	}
}

func (p *pool) chooserOf(tileID int) *chooser {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.choosers[tileID] == nil {
		p.choosers[tileID] = new(chooser)
	}
	return p.choosers[tileID]
}

func (p *pool) Commit() {
	for _, d := range p.members {
		d.queue.Commit()
	}
}

func (p *pool) Stats() kind.Stats {
	if len(p.members) == 1 {
		return p.members[0].stats()
	}
	total := kind.Stats{Drops: map[string]uint64{}, Parts: map[string]kind.Stats{}}
	if p.config.bypass {
		total.ByKernel = new(uint64)
	}
	for _, d := range p.members {
		part := d.stats()
		total.Parts[d.name] = part
		total.Sent += part.Sent
		total.Queued += part.Queued
		if part.ByKernel != nil {
			*total.ByKernel += *part.ByKernel
		}
		for why, n := range part.Drops {
			total.Drops[why] += n
		}
	}
	return total
}

func (p *pool) Close() (err error) {
	for _, d := range p.members {
		if d.queue.Stats().Queued == 0 {
			d.endWait()
		}
		d.stopWaiting()
		if closeErr := d.queue.Close(); closeErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", d.name, closeErr))
		}
	}
	p.unsubscribe()
	return errors.Join(err, p.closeMonitor())
}
