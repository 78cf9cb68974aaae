//go:build linux

package route

import (
	"math/bits"
	"sync/atomic"
)

const (
	tableSets = 4096
	tableWays = 8
	// An entry that a tile used this few ticks ago is never displaced, so a
	// flood of new destinations costs steady traffic nothing.
	busyTicks = 4
	// An entry unused for this many ticks is forgotten.
	idleTicks = 60
)

// An entry is the kernel's answer about a flow. Only lastUsed changes.
type entry struct {
	flow      flow
	path      *path      // nil if only the kernel can send it
	neighbour *neighbour // nil if the path needs none
	lastUsed  atomic.Int64
}

// A table holds the flows in use. Tiles read it; the holder of Router.mu writes.
type table struct {
	seed [3]uint64
	sets [tableSets]set
}

type set [tableWays]atomic.Pointer[entry]

// hash is keyed, as remote senders choose the addresses that get answered.
func (t *table) hash(f *flow) uint64 {
	src, dst := f.src.Addr().As16(), f.dst.Addr().As16()
	ports := uint64(f.src.Port())<<16 | uint64(f.dst.Port())
	to := mix(native.Uint64(dst[:])^t.seed[0], native.Uint64(dst[8:])^t.seed[1])
	from := mix(native.Uint64(src[:])^t.seed[1], native.Uint64(src[8:])^t.seed[2])
	return mix(to^ports, from^t.seed[0])
}

func mix(a, b uint64) uint64 {
	high, low := bits.Mul64(a, b)
	return high ^ low
}

func (t *table) setOf(f *flow) *set { return &t.sets[t.hash(f)%tableSets] }

func (s *set) find(f *flow) *entry {
	for i := range s {
		if e := s[i].Load(); e != nil && e.flow == *f {
			return e
		}
	}
	return nil
}

// vacancy returns the place for a new entry, or nil if all are busy.
func (s *set) vacancy(now int64) (place *atomic.Pointer[entry]) {
	oldest := now - busyTicks + 1
	for i := range s {
		e := s[i].Load()
		if e == nil {
			return &s[i]
		}
		if used := e.lastUsed.Load(); used < oldest {
			place, oldest = &s[i], used
		}
	}
	return place
}
