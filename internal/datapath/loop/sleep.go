package loop

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Sends complete without an event, so a tile wakes to look. It looks less and less
// often at a device that finishes none.
const firstRecheck, lastRecheck = 100 * time.Microsecond, 10 * time.Millisecond

var wakeUp = [8]byte{1}

type sleeper struct {
	asleep  atomic.Bool
	fds     []unix.PollFd // one for each queue, then wake
	timeout unix.Timespec
	wakeUps [8]byte // a local buffer would escape under the race detector

	recheck  time.Duration
	finished uint64 // sends, as of the last recheck

	mu   sync.Mutex // keeps Wake from a closed, and perhaps reused, descriptor
	wake int
}

// Wake ends the tile's sleep. Any goroutine may call it, after it has stored
// whatever the tile should see.
func (t *Tile) Wake() {
	if s := &t.sleeper; s.asleep.Load() {
		s.mu.Lock()
		_, _ = unix.Write(s.wake, wakeUp[:]) // fails only if it is readable already, or closed
		s.mu.Unlock()
	}
}

func (s *sleeper) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	fd := s.wake
	s.wake = -1
	return unix.Close(fd)
}

func (s *sleeper) nextRecheck(finished uint64) time.Duration {
	if finished != s.finished {
		s.finished, s.recheck = finished, 0
	}
	s.recheck = min(max(2*s.recheck, firstRecheck), lastRecheck)
	return s.recheck
}

// sleep arms the queues, looks once more for what came before they were armed,
// and only then waits.
func (t *Tile) sleep() {
	s, limit := &t.sleeper, time.Duration(math.MaxInt32)*time.Second
	for i, q := range t.queues {
		s.fds[i] = unix.PollFd{Fd: int32(q.Arm()), Events: unix.POLLIN}
		if s.fds[i].Fd < 0 {
			limit = housekeepingInterval
		}
	}
	s.fds[len(t.queues)] = unix.PollFd{Fd: int32(s.wake), Events: unix.POLLIN}
	s.asleep.Store(true)
	if t.mailbox.filled.Load() || t.anyWaiting() || t.flushSends() {
		s.asleep.Store(false)
		return
	}
	if t.cfg.Sender.Busy() {
		limit = min(limit, s.nextRecheck(t.cfg.Sender.Finished()))
	}
	for _, sink := range t.flushing {
		limit = min(limit, max(sink.nextFlush, t.nextHousework)-t.lastPoll)
	}
	if t.producer != nil {
		limit = min(limit, t.nextProduce-t.lastPoll)
	}
	t.publish(true)
	s.timeout = unix.NsecToTimespec(int64(max(limit, 0)))
	t.published.resting.Store(true)
	_, _ = unix.Ppoll(s.fds, &s.timeout, nil) // a signal is just an early wake-up
	t.published.resting.Store(false)
	s.asleep.Store(false)

	for i, q := range t.queues {
		if s.fds[i].Revents != 0 {
			q.Woken()
		}
	}
	if s.fds[len(t.queues)].Revents != 0 {
		_, _ = unix.Read(s.wake, s.wakeUps[:])
	}
	t.resetClock()                    // sleep is no gap in polling
	t.watch.total = t.watch.brief + 1 // and housework may be what it woke for
}

func (t *Tile) anyWaiting() bool {
	if t.poll() == 0 {
		return false
	}
	t.lastWork = t.lastPoll
	return true
}

// flushSends leaves no partial batch behind, and reports whether it got anywhere.
func (t *Tile) flushSends() bool {
	if !t.cfg.Sender.Busy() {
		return false
	}
	t.cfg.Sender.Flush()
	return t.cfg.Sender.Progressed()
}
