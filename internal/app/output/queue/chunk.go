package queue

import (
	"reflect"
	"sync/atomic"
)

const (
	// A quarter of a chunk is for offsets and notes. The rest of the smallest
	// holds the largest frame.
	minChunkSize = 128 << 10
	maxChunkSize = 256 << 10

	// MaxFraming is the most that a writer may put around a frame.
	MaxFraming = 64
)

// A Chunk is a run of records: their bytes end to end, and a note for each.
type Chunk[N any] struct {
	Data    []byte
	Notes   []N
	offsets []uint32 // one more than there are records

	// These belong to the lender.
	number   uint32
	nextFree atomic.Uint32
}

func newChunk[N any](size int) *Chunk[N] {
	c := new(Chunk[N])
	c.allocate(size)
	return c
}

func (c *Chunk[N]) allocate(size int) {
	records := size / 4 / (4 + int(reflect.TypeFor[N]().Size()))
	c.Data = make([]byte, 0, size/4*3)
	c.Notes = make([]N, 0, records-1)
	c.offsets = make([]uint32, 1, records)
}

func (c *Chunk[N]) release() {
	c.Data = nil
	c.Notes = nil
	c.offsets = nil
}

// Len returns the number of records.
func (c *Chunk[N]) Len() int { return len(c.Notes) }

func (c *Chunk[N]) hasRoom(size int) bool {
	return len(c.Notes) < cap(c.Notes) && len(c.Data)+size <= cap(c.Data)
}

// EndRecord makes a record of what has been appended to Data.
func (c *Chunk[N]) EndRecord(note N) {
	c.offsets = append(c.offsets, uint32(len(c.Data)))
	c.Notes = append(c.Notes, note)
}

// Bytes returns those of the records from first to end.
func (c *Chunk[N]) Bytes(first, end int) []byte { return c.Data[c.offsets[first]:c.offsets[end]] }

// Size returns the length of record i.
func (c *Chunk[N]) Size(i int) int { return int(c.offsets[i+1] - c.offsets[i]) }

// Fit returns the end of the records, from first on, that lie wholly within size bytes.
func (c *Chunk[N]) Fit(first int, size int64) (end int) {
	end = first
	for end < c.Len() && int64(c.offsets[end+1]-c.offsets[first]) <= size {
		end++
	}
	return end
}

func (c *Chunk[N]) reset() {
	c.Data = c.Data[:0]
	c.Notes = c.Notes[:0]
	c.offsets = c.offsets[:1]
}
