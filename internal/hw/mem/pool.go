package mem

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
)

// A Pool divides a region into frames. The first ones start out with their
// queue; the rest are spares, which stand in for frames that a program keeps.
//
// A frame is with the queue, held, or spare. Only the tile takes spares and
// issues tickets; any goroutine may release.
type Pool struct {
	region *Region
	Indexer
	stride uintptr
	spares int
	spare  []uint32 // the tile's own
	// Released, if the tile sets it before a ticket leaves its hands, counts the releases.
	Released *atomic.Uint64

	mu       sync.Mutex
	returned []uint32
	releases []uint32 // by frame; makes a used ticket worthless
	closed   bool
}

// A Ticket stands for one holding of one frame.
type Ticket struct{ frame, release uint32 }

// NewPool takes over region, and puts queued+spares frames at its start.
func NewPool(region *Region, stride, queued, spares int) *Pool {
	p := &Pool{
		region: region, Indexer: Indexer{Addr(region.Bytes), math.MaxUint64/uint64(stride) + 1},
		stride: uintptr(stride), spares: spares,
		spare: make([]uint32, spares), returned: make([]uint32, 0, spares),
		releases: make([]uint32, len(region.Bytes)/stride),
	}
	for i := range p.spare {
		p.spare[i] = uint32(queued + spares - 1 - i)
	}
	return p
}

// Frame returns the address of frame i.
func (p *Pool) Frame(i int) uintptr { return p.base + uintptr(i)*p.stride }

// Frames returns how many frames the region holds. Those after the spares may be a
// send ring's, which exchanges them with the queue.
func (p *Pool) Frames() int { return len(p.releases) }

// Contains reports whether addr lies in one of them.
func (p *Pool) Contains(addr uintptr) bool { return addr-p.base < uintptr(p.Frames())*p.stride }

// An Indexer numbers a pool's frames. It multiplies, which is faster than dividing.
type Indexer struct {
	base       uintptr
	reciprocal uint64 // 2^64 over the stride, rounded up
}

// Index returns the number of the frame that addr lies in.
func (x Indexer) Index(addr uintptr) int {
	i, _ := bits.Mul64(uint64(addr-x.base), x.reciprocal)
	return int(i)
}

// Spare takes a spare frame, if one is left. The caller must then Hold a frame.
func (p *Pool) Spare() (addr uintptr, ok bool) {
	if len(p.spare) == 0 {
		p.mu.Lock()
		p.spare, p.returned = p.returned, p.spare
		p.mu.Unlock()
		if len(p.spare) == 0 {
			return 0, false
		}
	}
	last := len(p.spare) - 1
	addr, p.spare = p.Frame(int(p.spare[last])), p.spare[:last]
	return addr, true
}

// Hold issues the ticket that releases the frame around addr.
func (p *Pool) Hold(addr uintptr) Ticket {
	i := p.Index(addr)
	return Ticket{uint32(i), p.releases[i]}
}

// Release makes spares of the frames of ticket(0) to ticket(n-1). It ignores a
// ticket that was used before.
func (p *Pool) Release(n int, ticket func(i int) Ticket) {
	p.mu.Lock()
	defer p.mu.Unlock()
	before := len(p.returned)
	for i := range n {
		if t := ticket(i); p.releases[t.frame] == t.release {
			p.releases[t.frame]++
			p.returned = append(p.returned, t.frame)
		}
	}
	if p.Released != nil {
		p.Released.Add(uint64(len(p.returned) - before))
	}
	if p.closed {
		_ = p.unmapIfUnheld() // Close has returned; nobody is left to tell
	}
}

// Close unmaps the frames, as soon as none is held. The tile must have ended.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	return p.unmapIfUnheld()
}

func (p *Pool) unmapIfUnheld() error {
	if p.region == nil || len(p.spare)+len(p.returned) < p.spares {
		return nil
	}
	region := p.region
	p.region = nil
	return region.Close()
}
