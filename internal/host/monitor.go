package host

import (
	"io"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Monitor follows a host's configuration. Its methods are safe for concurrent use.
//
// Its locks are taken in this order: joining or reading, mu, a subscriber's.
// None is held while a subscriber is called.
type Monitor struct {
	source Source
	links  atomic.Pointer[[]Link]
	// linkWatcher is nil unless the source is Linux.
	linkWatcher atomic.Pointer[linkWatcher]

	stale   chan struct{} // the links must be read again
	broken  chan struct{} // something has failed, and must be retried
	quit    chan struct{}
	workers sync.WaitGroup

	reading sync.Mutex // keeps an older reading from replacing a newer one

	joining sync.Mutex // guards watches
	watches map[Topic]io.Closer

	mu          sync.Mutex // guards the rest, and is never held over a system call
	subscribers map[*subscriber]bool
	readErr     error
	watchErrs   map[Topic]error
	closed      bool
}

// A linkWatcher is a watch on Links that can tell whether a reading is still current.
type linkWatcher interface {
	unchanged() bool
	// beginReading returns a function to call with the reading's result.
	beginReading() (end func(error))
}

// NewMonitor starts to follow a source. If it cannot, it keeps trying, and
// tells the subscribers to Failures. The monitor must be closed.
func NewMonitor(source Source) *Monitor {
	m := &Monitor{
		source:      source,
		stale:       make(chan struct{}, 1),
		broken:      make(chan struct{}, 1),
		quit:        make(chan struct{}),
		watches:     map[Topic]io.Closer{},
		subscribers: map[*subscriber]bool{},
		watchErrs:   map[Topic]error{},
	}
	m.links.Store(new([]Link))
	m.adjustWatches()
	m.reread()
	m.workers.Go(m.followLinks)
	m.workers.Go(m.retry)
	return m
}

// Links returns the latest reading, which the caller must not change. It never waits.
func (m *Monitor) Links() []Link { return *m.links.Load() }

// Refresh is Links for a caller who may know of a change whose notification is
// still on its way. It is cheap if there is none. With an error it returns the
// last good reading.
func (m *Monitor) Refresh() ([]Link, error) {
	m.reading.Lock()
	defer m.reading.Unlock()
	if w := m.linkWatcher.Load(); w != nil && (*w).unchanged() {
		return m.Links(), nil
	}
	err := m.readLocked()
	return m.Links(), err
}

func (m *Monitor) reread() {
	m.reading.Lock()
	defer m.reading.Unlock()
	_ = m.readLocked() // it announces its error
}

func (m *Monitor) readLocked() error {
	end := func(error) {}
	if w := m.linkWatcher.Load(); w != nil {
		end = (*w).beginReading()
	}
	links, err := m.source.Links()
	end(err)
	if err == nil && !reflect.DeepEqual(links, m.Links()) {
		m.links.Store(&links)
		m.publish(Change{Topics: Links})
	}
	m.setReadErr(err)
	return err
}

// Subscribe calls notify after each change to any of the topics, one call at a
// time, on a goroutine of the subscription's own. It misses no change made
// after it returns. A subscriber to Failures also hears of one that already stands.
//
// Cancel waits for a call in progress, so notify must not call it.
func (m *Monitor) Subscribe(topics Topic, notify func(Change)) (cancel func()) {
	s := m.addSubscriber(topics, notify)
	if s == nil {
		return func() {}
	}
	m.adjustWatches()
	return func() { m.unsubscribe(s) }
}

// addSubscriber returns nil if the monitor is closed.
func (m *Monitor) addSubscriber(topics Topic, notify func(Change)) *subscriber {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil
	}
	s := startSubscriber(topics, notify)
	m.subscribers[s] = true
	if err := m.failureLocked(); err != nil {
		s.post(Change{Topics: Failures, Err: err})
	}
	return s
}

func (m *Monitor) unsubscribe(s *subscriber) {
	m.mu.Lock()
	if m.subscribers[s] {
		delete(m.subscribers, s)
		close(s.quit)
	}
	m.mu.Unlock()
	s.running.Wait()
	m.adjustWatches()
}

// Close stops the monitor, and cancels the subscriptions that remain.
func (m *Monitor) Close() error {
	m.mu.Lock()
	if !m.closed {
		m.closed = true
		close(m.quit)
	}
	remaining := slices.Collect(maps.Keys(m.subscribers))
	m.mu.Unlock()
	for _, s := range remaining {
		m.unsubscribe(s)
	}
	m.workers.Wait()
	m.adjustWatches()
	return nil
}

func (m *Monitor) publish(c Change) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for s := range m.subscribers {
		s.post(c)
	}
}

// followLinks rereads the links after each change, in at most half of a core's time.
func (m *Monitor) followLinks() {
	for m.await(m.stale) {
		start := time.Now()
		m.reread()
		m.sleep(min(time.Since(start), time.Second))
	}
}

// await reports false if the monitor closes first.
func (m *Monitor) await(wake chan struct{}) bool {
	select {
	case <-wake:
		return true
	case <-m.quit:
		return false
	}
}

// sleep reports false if the monitor closes first.
func (m *Monitor) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-m.quit:
		return false
	}
}
