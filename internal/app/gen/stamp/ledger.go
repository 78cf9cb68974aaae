package stamp

import "sync"

// The limits of a Ledger, which together hold it under 48 MiB.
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

// A Ledger follows streams that any number of goroutines receive. The zero
// value is ready.
type Ledger struct {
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
func (l *Ledger) find(id uint32) *stream {
	if s, ok := l.streams.Load(id); ok {
		return s.(*stream)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if s, ok := l.streams.Load(id); ok {
		return s.(*stream)
	}
	if len(l.all) == MaxStreams {
		l.untracked++
		return nil
	}
	s := &stream{id: id}
	l.all = append(l.all, s)
	l.streams.Store(id, s)
	return s
}

// Counts returns the totals of all streams.
func (l *Ledger) Counts() Counts {
	l.mu.Lock()
	all, c := l.all, Counts{Streams: uint64(len(l.all)), Untracked: l.untracked, Unstamped: l.unstamped}
	l.mu.Unlock()
	for _, s := range all {
		s.mu.Lock()
		c.Unique, c.Lost = c.Unique+s.unique, c.Lost+s.next-s.unique
		c.Duplicates, c.Reordered, c.Late = c.Duplicates+s.duplicates, c.Reordered+s.reordered, c.Late+s.late
		s.mu.Unlock()
	}
	return c
}

// A Clerk enters one goroutine's packets in a Ledger. It keeps a stream's lock
// for a run of its packets, so each batch must end with Done.
type Clerk struct {
	Ledger *Ledger

	held      *stream
	unstamped uint64
}

// Enter records a payload, and reports whether it has a stamp not seen before.
func (c *Clerk) Enter(payload []byte) (s Stamp, fresh bool) {
	s, ok := Parse(payload)
	if !ok {
		c.unstamped++
		return s, false
	}
	if c.held == nil || c.held.id != s.Stream {
		c.release()
		if c.held = c.Ledger.find(s.Stream); c.held == nil {
			return s, false
		}
		c.held.mu.Lock()
	}
	return s, c.held.record(s.Sequence)
}

func (c *Clerk) release() {
	if c.held != nil {
		c.held.mu.Unlock()
		c.held = nil
	}
}

// Done ends a batch.
func (c *Clerk) Done() {
	if c.release(); c.unstamped > 0 {
		c.Ledger.mu.Lock()
		c.Ledger.unstamped, c.unstamped = c.Ledger.unstamped+c.unstamped, 0
		c.Ledger.mu.Unlock()
	}
}
