package host

import (
	"io"
	"sync"
	"sync/atomic"
)

// A Topic is a part of the host's configuration. Topics combine as bits.
type Topic uint8

// The topics.
const (
	// Links is all that is in a Link: state, addresses and queue counts.
	Links Topic = 1 << iota
	// Routes is routes, next hops and policy rules.
	Routes
	Neighbours
	// Failures tells when the monitor cannot read the host, and when it can again.
	Failures
)

// A Change tells a subscriber to look again. Changes in quick succession can share one.
type Change struct {
	Topics Topic
	// Err comes with Failures. It is nil once the monitor has recovered.
	Err error
}

// A Monitor follows a host's configuration. Its methods are safe for concurrent use.
type Monitor struct {
	source  Source
	watcher io.Closer
	links   atomic.Pointer[[]Link]
	reading sync.Mutex // keeps an older reading from replacing a newer one

	mu          sync.Mutex
	subscribers map[*subscriber]bool
}

type subscriber struct {
	topics Topic
	notify func(Change)
}

// NewMonitor starts to follow a source. The monitor must be closed.
func NewMonitor(source Source) *Monitor {
	m := &Monitor{source: source, subscribers: map[*subscriber]bool{}}
	m.links.Store(new([]Link))
	m.watcher, _ = source.WatchLinks(m.linksChanged)
	_, _ = m.Refresh()
	return m
}

// Links returns the latest reading, which the caller must not change. It never waits.
func (m *Monitor) Links() []Link { return *m.links.Load() }

// Refresh reads the links now, for a caller who may know of a change whose
// notification is still on its way.
func (m *Monitor) Refresh() ([]Link, error) {
	m.reading.Lock()
	defer m.reading.Unlock()
	links, err := m.source.Links()
	if err == nil {
		m.links.Store(&links)
	}
	return links, err
}

func (m *Monitor) linksChanged() {
	change := Change{Topics: Links}
	if _, err := m.Refresh(); err != nil {
		change = Change{Failures, err}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for s := range m.subscribers {
		if s.topics&change.Topics != 0 {
			s.notify(change)
		}
	}
}

// Subscribe calls notify after each change to any of the topics, one call at a
// time. Cancel waits for a call in progress, so notify must not call it.
func (m *Monitor) Subscribe(topics Topic, notify func(Change)) (cancel func()) {
	s := &subscriber{topics, notify}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.subscribers[s] = true
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.subscribers, s)
	}
}

// Close stops the monitor.
func (m *Monitor) Close() error {
	if m.watcher == nil {
		return nil
	}
	return m.watcher.Close()
}
