package send

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/spool"
)

// InboxSize is the most bytes that may wait for a tile to pick them up.
const InboxSize = 4 << 20

// inboxBurst bounds one turn's sending, so that receiving goes on beside it.
const inboxBurst = 256

// A Message is a datagram to send. It is an alias, so that package engine can
// spell out the same type.
type Message = struct {
	Addr    netip.AddrPort
	Payload []byte
}

// An Inbox takes datagrams for a tile to send, from any goroutine.
type Inbox struct {
	filled atomic.Bool

	mu      sync.Mutex
	spool   spool.Spool
	refused Counts
	closed  bool
	emptied chan struct{} // made for those who wait for room
}

// Put copies messages until one is refused, and returns how many it took. The
// tile must then be woken.
//
// ErrQueueFull, which means that the inbox holds limit bytes, counts nothing. With
// it a patient caller gets a channel that closes when there may be room.
func (in *Inbox) Put(src netip.AddrPort, messages []Message, limit int, patient bool) (n int, room <-chan struct{}, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed {
		return 0, nil, net.ErrClosed
	}
	for ; n < len(messages); n++ {
		src, dst := normalize(src, messages[n].Addr)
		if r, ok := check(dst, messages[n].Payload); !ok {
			err = in.refused.drop(r)
			break
		}
		if in.spool.Put(src, dst, messages[n].Payload, limit) {
			continue
		}
		if patient && in.emptied == nil {
			in.emptied = make(chan struct{})
		}
		room, err = in.emptied, ErrQueueFull
		break
	}
	if n > 0 && !in.filled.Load() {
		in.filled.Store(true)
	}
	return n, room, err
}

// CountFull counts messages that were given up for ErrQueueFull.
func (in *Inbox) CountFull(n int) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.refused.Drops[QueueFull] += uint64(n)
}

// Refused returns the counts of what Put has refused.
func (in *Inbox) Refused() Counts {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.refused
}

// Close makes Put refuse everything from now on.
func (in *Inbox) Close() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
}

func (in *Inbox) waiting() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.spool.Len()
}

// readable is the tile's. It takes the lock only to fetch more.
func (in *Inbox) readable() bool {
	if !in.spool.Readable() && in.filled.Load() {
		in.mu.Lock()
		in.spool.Swap()
		in.filled.Store(false)
		if in.emptied != nil {
			close(in.emptied)
			in.emptied = nil
		}
		in.mu.Unlock()
	}
	return in.spool.Readable()
}

// takeInbox sends some of the inbox, and reports whether more is left. What
// finds the ring full stays for the next turn.
func (s *Sender) takeInbox() (more bool) {
	in := &s.Inbox
	for i := 0; i < inboxBurst && in.readable(); i++ {
		item, payload := in.spool.Front()
		if full, _ := s.route(item.Src, item.Dst, payload); full { // errors have been counted
			break
		}
		in.spool.Pop()
	}
	return in.spool.Readable()
}

// Abandon counts all that is still unsent as failed. The inbox must be closed.
func (s *Sender) Abandon() {
	for ; s.Inbox.readable(); s.Inbox.spool.Pop() {
		s.counts.Drops[Failed]++
	}
	s.SetRing(nil, nil)
	s.busy = false
}
