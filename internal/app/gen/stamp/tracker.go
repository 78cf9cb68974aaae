package stamp

import "sync"

// The limits of a Tracker, which together hold it under 48 MiB.
const (
	MaxStreams = 1 << 16
	// Window is how far behind its stream's newest a packet can still be placed.
	Window = 4096
)

// Counts are a verdict on the packets so far. Each is in one of Unique,
// Duplicates, Late, Untracked and Unstamped.
type Counts struct {
	Streams uint64 `json:"streams"`
	Unique  uint64 `json:"unique"`
	// Lost counts the sequence numbers, below each stream's newest, that have not
	// come. It falls when one does.
	Lost       uint64 `json:"lost"`
	Duplicates uint64 `json:"duplicates"`
	// Reordered counts the unique packets that came after a newer one.
	Reordered uint64 `json:"reordered"`
	// Late counts those behind the window, which may or may not be duplicates.
	Late uint64 `json:"late"`
	// Untracked counts the packets of streams past MaxStreams.
	Untracked uint64 `json:"untracked"`
	Unstamped uint64 `json:"unstamped"`
}

// Verdicts returns, by name, the counts that together cover every packet.
func (c *Counts) Verdicts() map[string]uint64 {
	return map[string]uint64{"unique": c.Unique, "duplicate": c.Duplicates, "late": c.Late, "untracked": c.Untracked, "unstamped": c.Unstamped}
}

// A Tracker follows the sequence numbers of streams that any number of goroutines receive. The zero
// value is ready.
type Tracker struct {
	streams sync.Map // uint32 to *stream

	mu                   sync.Mutex
	all                  []*stream
	untracked, unstamped uint64
}

type stream struct {
	mu                                  sync.Mutex
	id                                  uint32
	next                                uint64 // one past the newest
	unique, duplicates, reordered, late uint64
	seen                                [Window / 64]uint64
}

// record reports whether the packet is new.
func (s *stream) record(sequence uint64) bool {
	word, bit := &s.seen[sequence%Window/64], uint64(1)<<(sequence%64)
	switch {
	case sequence >= s.next:
		s.forgetUpTo(sequence)
		s.next = sequence + 1
	case s.next-sequence > Window:
		s.late++
		return false
	case *word&bit != 0:
		s.duplicates++
		return false
	default:
		s.reordered++
	}
	*word |= bit
	s.unique++
	return true
}

// forgetUpTo clears the bits that the numbers in a gap take over.
func (s *stream) forgetUpTo(end uint64) {
	for n := max(s.next, end-min(end, Window)); n < end; {
		run := min(64-n%64, end-n)
		s.seen[n%Window/64] &^= (1<<run - 1) << (n % 64)
		n += run
	}
}

// find returns nil if the stream is new and there is no room for it.
func (t *Tracker) find(id uint32) *stream {
	if s, ok := t.streams.Load(id); ok {
		return s.(*stream)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if s, ok := t.streams.Load(id); ok {
		return s.(*stream)
	}
	if len(t.all) == MaxStreams {
		t.untracked++
		return nil
	}
	s := &stream{id: id}
	t.all = append(t.all, s)
	t.streams.Store(id, s)
	return s
}

// Counts returns the totals of all streams.
func (t *Tracker) Counts() Counts {
	t.mu.Lock()
	all, c := t.all, Counts{Streams: uint64(len(t.all)), Untracked: t.untracked, Unstamped: t.unstamped}
	t.mu.Unlock()
	for _, s := range all {
		s.mu.Lock()
		c.Unique += s.unique
		c.Lost += s.next - s.unique
		c.Duplicates += s.duplicates
		c.Reordered += s.reordered
		c.Late += s.late
		s.mu.Unlock()
	}
	return c
}

// A Recorder records one goroutine's packets in a Tracker. It keeps a stream's lock
// for a run of its packets, so each batch must end with Done.
type Recorder struct {
	Tracker *Tracker

	held      *stream
	unstamped uint64
}

// Record records a payload, and reports whether it has a stamp not seen before.
func (r *Recorder) Record(payload []byte) (s Stamp, fresh bool) {
	s, ok := Parse(payload)
	if !ok {
		r.unstamped++
		return s, false
	}
	if r.held == nil || r.held.id != s.Stream {
		r.release()
		r.held = r.Tracker.find(s.Stream)
		if r.held == nil {
			return s, false
		}
		r.held.mu.Lock()
	}
	return s, r.held.record(s.Sequence)
}

func (r *Recorder) release() {
	if r.held != nil {
		r.held.mu.Unlock()
		r.held = nil
	}
}

// Done ends a batch.
func (r *Recorder) Done() {
	r.release()
	if r.unstamped > 0 {
		r.Tracker.mu.Lock()
		r.Tracker.unstamped += r.unstamped
		r.unstamped = 0
		r.Tracker.mu.Unlock()
	}
}
