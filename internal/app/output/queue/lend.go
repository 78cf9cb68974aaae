package queue

import "sync/atomic"

// A lender holds the chunks that rings borrow beyond their own. Tiles share it,
// so lending takes no lock.
type lender[N any] struct {
	chunkSize   int
	chunks      []*Chunk[N] // by number, from 1
	made        atomic.Uint32
	unallocated atomic.Int64 // chunks that may still be made
	free        stack[N]
	hollow      stack[N] // free chunks that have given up their memory

	budget *budget      // nil if it shares none
	held   atomic.Int64 // chunks that have memory
	lent   atomic.Int64
	peak   atomic.Int64 // of lent, since the last trim
	trims  trimmer
}

func newLender[N any](chunks, chunkSize int) *lender[N] {
	l := &lender[N]{chunkSize: chunkSize, chunks: make([]*Chunk[N], 1+chunks)}
	l.free.chunks = l.chunks
	l.hollow.chunks = l.chunks
	l.unallocated.Store(int64(chunks))
	return l
}

// lend returns an empty chunk, or nil if the queue has reached its size or the budget is spent.
func (l *lender[N]) lend() *Chunk[N] {
	c := l.free.pop()
	if c == nil {
		c = l.allocate()
	}
	if c != nil {
		l.lent.Add(1)
	}
	return c
}

func (l *lender[N]) allocate() *Chunk[N] {
	if l.budget.spent() && l.held.Load()*int64(l.chunkSize) >= assuredSize {
		return nil
	}
	c := l.hollow.pop()
	if c == nil {
		c = l.newHollow()
	}
	if c == nil {
		return nil
	}
	c.allocate(l.chunkSize)
	l.held.Add(1)
	l.budget.add(int64(l.chunkSize))
	return c
}

func (l *lender[N]) newHollow() *Chunk[N] {
	for n := l.unallocated.Load(); n > 0; n = l.unallocated.Load() {
		if l.unallocated.CompareAndSwap(n, n-1) {
			c := &Chunk[N]{number: l.made.Add(1)}
			l.chunks[c.number] = c
			return c
		}
	}
	return nil
}

func (l *lender[N]) takeBack(c *Chunk[N]) {
	if lent := l.lent.Add(-1) + 1; lent > l.peak.Load() {
		l.peak.Store(lent)
	}
	l.free.push(c)
	l.trims.schedule()
}

// trim gives up the memory that has not been needed since the last call, and reports
// whether a free chunk still has some.
func (l *lender[N]) trim() (more bool) {
	needed := l.peak.Swap(0)
	for l.held.Load() > needed {
		c := l.free.pop()
		if c == nil {
			return false
		}
		c.release()
		l.hollow.push(c)
		l.held.Add(-1)
		l.budget.add(-int64(l.chunkSize))
		returnMemorySoon()
	}
	return l.held.Load() > 0
}

// close returns the lender's part of the budget. No handler may be running.
func (l *lender[N]) close() {
	l.trims.stop()
	l.budget.add(-l.held.Swap(0) * int64(l.chunkSize))
}

// A stack is a Treiber stack of chunks.
type stack[N any] struct {
	chunks []*Chunk[N] // the lender's
	// top is the number of the first chunk, or 0. Its upper half counts the
	// changes, so that a chunk which has left and come back fails a swap.
	top atomic.Uint64
}

func (s *stack[N]) replaceTop(old uint64, number uint32) bool {
	return s.top.CompareAndSwap(old, (old>>32+1)<<32|uint64(number))
}

func (s *stack[N]) pop() *Chunk[N] {
	for top := s.top.Load(); uint32(top) != 0; top = s.top.Load() {
		if c := s.chunks[uint32(top)]; s.replaceTop(top, c.nextFree.Load()) {
			return c
		}
	}
	return nil
}

func (s *stack[N]) push(c *Chunk[N]) {
	for {
		top := s.top.Load()
		c.nextFree.Store(uint32(top))
		if s.replaceTop(top, c.number) {
			return
		}
	}
}
