package record

import "sort"

// A Run is records that lie end to end in memory. A queue.Chunk is one.
type Run interface {
	Len() int
	// Bytes returns those of the records from first to end.
	Bytes(first, end int) []byte
	// Fit returns the end of the records, from first on, that lie wholly within size bytes.
	Fit(first int, size int64) int
}

// A Buffer is a Run that a writer makes itself. The zero value is empty.
type Buffer struct {
	Data []byte
	ends []int
}

// Reset empties the buffer.
func (b *Buffer) Reset() {
	b.Data = b.Data[:0]
	b.ends = b.ends[:0]
}

// EndRecord makes a record of what has been appended to Data.
func (b *Buffer) EndRecord() { b.ends = append(b.ends, len(b.Data)) }

func (b *Buffer) start(i int) int {
	if i == 0 {
		return 0
	}
	return b.ends[i-1]
}

// Len implements Run.
func (b *Buffer) Len() int { return len(b.ends) }

// Bytes implements Run.
func (b *Buffer) Bytes(first, end int) []byte { return b.Data[b.start(first):b.start(end)] }

// Fit implements Run.
func (b *Buffer) Fit(first int, size int64) int {
	return first + sort.Search(b.Len()-first, func(i int) bool { return int64(len(b.Bytes(first, first+i+1))) > size })
}

// A sequence numbers the records of several runs as one, so that one system call can write them.
type sequence []Run

func (s sequence) len() (n int) {
	for _, run := range s {
		n += run.Len()
	}
	return n
}

// appendPieces appends the bytes of the records from first to end.
func (s sequence) appendPieces(pieces [][]byte, first, end int) [][]byte {
	for _, run := range s {
		if from, to := max(first, 0), min(end, run.Len()); from < to {
			pieces = append(pieces, run.Bytes(from, to))
		}
		first -= run.Len()
		end -= run.Len()
	}
	return pieces
}

// fit is Run.Fit, and also returns the size of those records.
func (s sequence) fit(first int, limit int64) (end int, size int64) {
	end = first
	for _, run := range s {
		if first >= run.Len() {
			first -= run.Len()
			continue
		}
		to := run.Len()
		if int64(len(run.Bytes(first, to))) > limit-size {
			to = run.Fit(first, limit-size)
		}
		end += to - first
		size += int64(len(run.Bytes(first, to)))
		if to < run.Len() {
			break
		}
		first = 0
	}
	return end, size
}
