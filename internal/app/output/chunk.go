package output

import "reflect"

const (
	chunkSize  = 256 << 10
	chunkBytes = 192 << 10 // the rest is for offsets and notes

	// maxFraming is the most that a writer may put around a frame.
	maxFraming = 64
)

// A chunk is a run of records: their bytes end to end, and a note for each.
type chunk[N any] struct {
	data    []byte
	offsets []uint32 // one more than there are records
	notes   []N
}

func newChunk[N any]() *chunk[N] {
	records := (chunkSize - chunkBytes) / (4 + int(reflect.TypeFor[N]().Size()))
	return &chunk[N]{make([]byte, 0, chunkBytes), make([]uint32, 1, records), make([]N, 0, records-1)}
}

func (c *chunk[N]) len() int { return len(c.notes) }

func (c *chunk[N]) hasRoom(size int) bool {
	return len(c.notes) < cap(c.notes) && len(c.data)+size <= cap(c.data)
}

// commit makes a record of what has been appended to data.
func (c *chunk[N]) commit(note N) {
	c.offsets, c.notes = append(c.offsets, uint32(len(c.data))), append(c.notes, note)
}

// bytes returns those of the records from first to end.
func (c *chunk[N]) bytes(first, end int) []byte { return c.data[c.offsets[first]:c.offsets[end]] }

func (c *chunk[N]) size(i int) int { return int(c.offsets[i+1] - c.offsets[i]) }

// fit returns the end of the records, from first on, that lie wholly within size bytes.
func (c *chunk[N]) fit(first int, size int64) (end int) {
	for end = first; end < c.len() && int64(c.offsets[end+1]-c.offsets[first]) <= size; {
		end++
	}
	return end
}

func (c *chunk[N]) reset() { c.data, c.offsets, c.notes = c.data[:0], c.offsets[:1], c.notes[:0] }
