package output

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/tile"
)

// A member is one destination, with its queue.
type member interface {
	Output
	add(b *tile.Batch, which selection, flow *string)
}

// A pool gives each source address to one of its members.
type pool struct {
	names   []string
	seeds   []uint64
	members []member
}

func openUDP(_ context.Context, s Spec, env Env) (Output, error) {
	if s.keepSource && env.Lossless {
		return nil, errors.New("a capture holds other hosts' addresses, so replay does not send from them; leave out keep-source")
	}
	p := &pool{names: s.pool()}
	if len(p.names) == 1 {
		return openDestination(p.names[0], s, env)
	}
	for _, name := range p.names {
		own := env
		own.Log = env.Log.With(zap.String("destination", name))
		m, err := openDestination(name, s, own)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("%s: %w", name, err), p.Close())
		}
		p.seeds, p.members = append(p.seeds, seedOf(name)), append(p.members, m)
	}
	return p, nil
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

func (p *pool) NewHandler(flow string, _ int) tile.Handler {
	shares := make([]selection, len(p.members))
	var last netip.Addr
	var lastOwner int
	return func(b *tile.Batch) {
		clear(shares)
		for i := range b.Packets() {
			if src := b.Packets()[i].Src().Addr(); src != last {
				last, lastOwner = src, owner(p.seeds, src)
			}
			shares[lastOwner] |= 1 << i
		}
		for m, share := range shares {
			if share != 0 {
				p.members[m].add(b, share, &flow)
			}
		}
	}
}

func (p *pool) Commit() {
	for _, m := range p.members {
		m.Commit()
	}
}

func (p *pool) Stats() Stats {
	total := Stats{Drops: map[string]uint64{}, Parts: map[string]Stats{}}
	for i, m := range p.members {
		part := m.Stats()
		total.Parts[p.names[i]] = part
		total.Sent, total.Queued = total.Sent+part.Sent, total.Queued+part.Queued
		for why, n := range part.Drops {
			total.Drops[why] += n
		}
	}
	return total
}

func (p *pool) Close() (err error) {
	for i, m := range p.members {
		if e := m.Close(); e != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", p.names[i], e))
		}
	}
	return err
}
