package mem

import "sync"

// A Pool divides a region into frames. The first ones start out with their
// queue; the rest are spares, which stand in for frames that a program keeps.
//
// A frame is with the queue, held, or spare. Only the tile takes spares and
// issues tickets; any goroutine may release.
type Pool struct {
	region *Region
	base   uintptr
	stride uintptr
	spares int
	spare  []uint32 // the tile's own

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
		region: region, base: Addr(region.Bytes), stride: uintptr(stride), spares: spares,
		spare: make([]uint32, spares), returned: make([]uint32, 0, spares),
		releases: make([]uint32, queued+spares),
	}
	for i := range p.spare {
		p.spare[i] = uint32(queued + spares - 1 - i)
	}
	return p
}

// Frame returns the address of frame i.
func (p *Pool) Frame(i int) uintptr { return p.base + uintptr(i)*p.stride }

// Index returns the number of the frame that addr lies in.
func (p *Pool) Index(addr uintptr) int { return int((addr - p.base) / p.stride) }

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
	for i := range n {
		if t := ticket(i); p.releases[t.frame] == t.release {
			p.releases[t.frame]++
			p.returned = append(p.returned, t.frame)
		}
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
