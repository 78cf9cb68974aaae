package memif

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/backend/memif/shm"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A session is one reader's rings.
type session struct {
	server *shm.Server
	lanes  []*lane
	// toSignal names the lanes whose reader sleeps. A reader can make the write of a
	// signal block, so no tile does it.
	toSignal chan *lane
	fault    atomic.Pointer[error]
}

// A lane is one ring. Tiles share it only if the reader has too few, so its lock
// is mostly for the end of the session.
type lane struct {
	session   *session
	ring      shm.Ring
	signalled atomic.Bool

	mu      sync.Mutex
	writer  *shm.Writer // nil once the reader is gone or has misbehaved
	owners  []*account  // by slot, of the frame that ends there
	settled uint16      // frames before this index are counted
	scratch []byte
}

func newSession(server *shm.Server) *session {
	s := &session{server: server, toSignal: make(chan *lane, len(server.ToClient))}
	for _, w := range server.ToClient {
		s.lanes = append(s.lanes, &lane{session: s, ring: w.Ring, writer: w, owners: make([]*account, w.Size())})
	}
	return s
}

// run returns why the session ended. Nothing then touches the reader's memory.
func (s *session) run() error {
	signalling := make(chan struct{})
	go s.signal(signalling)
	err := s.server.Confirm()
	if err == nil {
		err = s.server.Wait()
	}
	for _, l := range s.lanes {
		l.mu.Lock()
		l.collect()
		l.end()
		l.mu.Unlock()
	}
	close(s.toSignal)
	s.unblockUntil(signalling)
	if fault := s.fault.Load(); fault != nil {
		return *fault
	}
	return err
}

func (s *session) signal(done chan<- struct{}) {
	defer close(done)
	for l := range s.toSignal {
		l.signalled.Store(false)
		l.ring.Signal()
	}
}

// unblockUntil empties the event descriptors, in case the reader has filled one.
func (s *session) unblockUntil(done <-chan struct{}) {
	for {
		select {
		case <-done:
			return
		case <-time.After(10 * time.Millisecond):
		}
		for _, l := range s.lanes {
			l.ring.ClearSignals()
		}
	}
}

func (s *session) collect() {
	for _, l := range s.lanes {
		l.mu.Lock()
		l.collect()
		l.mu.Unlock()
	}
}

// giveUpOn counts what the reader has not taken of some accounts' frames.
func (s *session) giveUpOn(accounts []*account) {
	for _, l := range s.lanes {
		l.mu.Lock()
		for slot, a := range l.owners {
			if a != nil && slices.Contains(accounts, a) {
				a.unread.Add(1)
				l.owners[slot] = nil
			}
		}
		l.mu.Unlock()
	}
}

func (l *lane) write(descs []packet.Desc, which kind.Selection, a *account) {
	l.mu.Lock()
	defer l.mu.Unlock()
	offered := uint64(which.Len())
	if l.writer == nil {
		a.noReader.Add(offered)
		return
	}
	var put uint64
	var signal bool
	err := shm.Guard(func() error {
		w := l.writer
		if err := l.settle(); err != nil {
			return err
		}
		w.Prefetch(int(offered))
		for ; which != 0; which = which.Rest() {
			if err := w.Put(l.frameOf(&descs[which.First()])); err == nil {
				l.owners[w.Slot(w.Next()-1)] = a
				put++
			} else if err != shm.ErrFull {
				return err
			}
		}
		signal = put > 0 && w.Publish()
		return nil
	})
	a.queued.Add(put)
	switch {
	case err != nil:
		a.noReader.Add(offered - put)
		l.fail(err)
	case put < offered:
		a.full.Add(offered - put)
	}
	if signal && !l.signalled.Swap(true) {
		l.session.toSignal <- l // it has room for every lane
	}
}

// frameOf gives a frame from a socket the checksums that a reader may check.
func (l *lane) frameOf(d *packet.Desc) []byte {
	if d.Flags&packet.ViaKernel == 0 || d.Encap != packet.Plain {
		return d.Bytes()
	}
	l.scratch = append(append(l.scratch[:0], d.Head()...), d.Tail()...)
	header.CompleteReceived(l.scratch)
	return l.scratch
}

// settle counts the frames whose buffers the reader has given back. It needs a guard.
func (l *lane) settle() error {
	w := l.writer
	if err := w.Refresh(); err != nil {
		return err
	}
	var owner *account
	var run uint64
	for end := w.Returned(); int16(end-l.settled) > 0; l.settled++ {
		slot := &l.owners[w.Slot(l.settled)]
		if *slot != owner {
			owner.addSent(run)
			owner, run = *slot, 0
		}
		*slot = nil
		run++
	}
	owner.addSent(run)
	return nil
}

// addSent takes nil for the slots in which no frame ends.
func (a *account) addSent(n uint64) {
	if a != nil {
		a.sent.Add(n)
	}
}

func (l *lane) collect() {
	if l.writer == nil {
		return
	}
	if err := shm.Guard(l.settle); err != nil {
		l.fail(err)
	}
}

// fail ends the session for the reader's fault.
func (l *lane) fail(err error) {
	l.end()
	l.session.fault.CompareAndSwap(nil, &err)
	l.session.server.Interrupt()
}

func (l *lane) end() {
	l.writer = nil
	for slot, a := range l.owners {
		if a != nil {
			a.unread.Add(1)
			l.owners[slot] = nil
		}
	}
}
