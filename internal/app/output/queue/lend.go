package queue

import "sync/atomic"

// A lender holds the chunks that rings borrow beyond their own. Tiles share it,
// so it takes no lock: the free chunks are a Treiber stack.
type lender[N any] struct {
	chunkSize   int
	chunks      []*Chunk[N] // by number, from 1
	made        atomic.Uint32
	unallocated atomic.Int64 // chunks that may still be made
	// top is the number of the first free chunk, or 0. Its upper half counts the
	// changes, so that a chunk which has left and come back fails a swap.
	top atomic.Uint64
}

func newLender[N any](chunks, chunkSize int) *lender[N] {
	l := &lender[N]{chunkSize: chunkSize, chunks: make([]*Chunk[N], 1+chunks)}
	l.unallocated.Store(int64(chunks))
	return l
}

func (l *lender[N]) replaceTop(old uint64, number uint32) bool {
	return l.top.CompareAndSwap(old, (old>>32+1)<<32|uint64(number))
}

// lend returns an empty chunk, or nil if the queue has reached its size.
func (l *lender[N]) lend() *Chunk[N] {
	for top := l.top.Load(); uint32(top) != 0; top = l.top.Load() {
		if c := l.chunks[uint32(top)]; l.replaceTop(top, c.nextFree.Load()) {
			return c
		}
	}
	for n := l.unallocated.Load(); n > 0; n = l.unallocated.Load() {
		if l.unallocated.CompareAndSwap(n, n-1) {
			c := newChunk[N](l.chunkSize)
			c.number = l.made.Add(1)
			l.chunks[c.number] = c
			return c
		}
	}
	return nil
}

func (l *lender[N]) takeBack(c *Chunk[N]) {
	for {
		top := l.top.Load()
		c.nextFree.Store(uint32(top))
		if l.replaceTop(top, c.number) {
			return
		}
	}
}
