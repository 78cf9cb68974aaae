package udp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"sync"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/loop"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/tile"
)

// A member is one destination, behind its queue.
type member struct {
	kind.Output
	name        string
	destination *destination
	ring        func(tileID int) ring
}

type ring interface {
	Add(b *tile.Batch, which kind.Selection, flow *string)
}

// A pool gives each source address to one of its members. It may have only one.
type pool struct {
	members      []member
	seeds        []uint64
	closeMonitor func() error
}

func (c *config) Prepare(_ context.Context, env kind.Env) (kind.Output, error) {
	if c.keepSource && env.Lossless {
		return nil, errors.New("a capture holds other hosts' addresses, so replay does not send from them; leave out keep-source")
	}
	p := &pool{closeMonitor: func() error { return nil }}
	if env.Host == nil || env.Lossless {
		env.Loops = new(loop.Guard) // no flow listens on this host, so it is told of none
	}
	if env.Host == nil {
		env.Host = host.NewMonitor(host.Linux{})
		p.closeMonitor = sync.OnceValue(env.Host.Close)
	}
	if err := p.prepare(c, env); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *pool) prepare(c *config, env kind.Env) error {
	if _, err := host.LinkByName(env.Host.Links(), c.link); c.link != "" && err != nil {
		// It may be so new that its notification is still on the way.
		if _, err := env.Host.Refresh(); err != nil {
			return err
		}
	}
	for _, to := range c.destinations {
		name := textOf(to)
		own := env
		if len(c.destinations) > 1 {
			own.Log = env.Log.With(zap.String("destination", name))
		}
		d, err := prepareDestination(c, to, own)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		if c.keepSource {
			p.members = append(p.members, newMember(name, d, &sourceKeeper{destination: d}, badSource))
		} else {
			p.members = append(p.members, newMember(name, d, &plainSender{destination: d}))
		}
		p.seeds = append(p.seeds, seedOf(name))
	}
	return nil
}

func newMember[N any](name string, d *destination, w queue.Writer[N], reasons ...queue.Reason) member {
	q := queue.New(w, d.env, append(reasons, notUDP, tooLarge, refused, unreachable, unresolved, looped)...)
	return member{Output: q, name: name, destination: d, ring: func(tileID int) ring { return q.Ring(tileID) }}
}

func seedOf(name string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(name))
	return h.Sum64()
}

// owner is a rendezvous hash: the highest score wins, so a member that comes or
// goes moves only its own sources. A change here would move them all.
func owner(seeds []uint64, src netip.Addr) (best int) {
	b := src.As16()
	key := mix(mix(binary.BigEndian.Uint64(b[:])) ^ binary.BigEndian.Uint64(b[8:]))
	var highest uint64
	for i, seed := range seeds {
		if score := mix(key ^ seed); score > highest {
			best, highest = i, score
		}
	}
	return best
}

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (p *pool) NewHandler(flow string, tileID int) tile.Handler {
	if len(p.members) == 1 {
		return p.members[0].NewHandler(flow, tileID)
	}
	rings := make([]ring, len(p.members))
	for i, m := range p.members {
		rings[i] = m.ring(tileID)
	}
	shares := make([]kind.Selection, len(p.members))
	var last netip.Addr
	var lastOwner int
	return func(b *tile.Batch) {
		clear(shares)
		for i := range b.Packets() {
			if src := b.Packets()[i].Src().Addr(); src != last {
				last = src
				lastOwner = owner(p.seeds, src)
			}
			shares[lastOwner] |= 1 << i
		}
		for m, share := range shares {
			if share != 0 {
				rings[m].Add(b, share, &flow)
			}
		}
	}
}

func (p *pool) Commit() {
	for _, m := range p.members {
		m.Commit()
	}
}

func (p *pool) Stats() kind.Stats {
	if len(p.members) == 1 {
		return p.members[0].Stats()
	}
	total := kind.Stats{Drops: map[string]uint64{}, Parts: map[string]kind.Stats{}}
	for _, m := range p.members {
		part := m.Stats()
		total.Parts[m.name] = part
		total.Sent += part.Sent
		total.Queued += part.Queued
		for why, n := range part.Drops {
			total.Drops[why] += n
		}
	}
	return total
}

func (p *pool) Close() (err error) {
	for _, m := range p.members {
		if m.Stats().Queued == 0 {
			m.destination.endWait()
		}
		m.destination.stopWaiting()
		if closeErr := m.Close(); closeErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", m.name, closeErr))
		}
	}
	return errors.Join(err, p.closeMonitor())
}
