package host

import (
	"cmp"
	"fmt"
	"time"
)

// The wait before a retry doubles from the first of these to the second.
const firstRetry, slowestRetry = 20 * time.Millisecond, 5 * time.Second

// adjustWatches makes the source watch the topics that are wanted, and no
// others. It replaces a watch that has failed.
func (m *Monitor) adjustWatches() {
	m.joining.Lock()
	defer m.joining.Unlock()
	for _, topic := range []Topic{Links, Routes, Neighbours, Qdiscs} {
		wanted, failed := m.watchState(topic)
		if w := m.watches[topic]; w != nil && (failed || !wanted) {
			_ = w.Close() // a socket that was only read has nothing to lose
			delete(m.watches, topic)
		}
		switch {
		case !wanted:
			m.setWatchErr(topic, nil)
		case m.watches[topic] == nil:
			m.startWatch(topic, failed)
		}
	}
}

func (m *Monitor) watchState(topic Topic) (wanted, failed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	topics := Links
	for s := range m.subscribers {
		topics |= s.topics
	}
	return topics&topic != 0 && !m.closed, m.watchErrs[topic] != nil
}

func (m *Monitor) startWatch(topic Topic, afterFailure bool) {
	// The new watch may fail at once, and clearing the old error must not erase that.
	started := make(chan struct{})
	defer close(started)
	w, err := m.source.Watch(topic, func(c Change) {
		if c.Err != nil {
			<-started
			m.setWatchErr(topic, c.Err)
		} else {
			m.changed(c)
		}
	})
	if err == nil {
		m.watches[topic] = w
	}
	if kernel, ok := w.(linkWatcher); ok && topic == Links {
		m.linkWatcher.Store(&kernel)
	}
	if afterFailure {
		m.changed(Change{Topics: topic}) // nobody was listening
	}
	m.setWatchErr(topic, err)
}

func (m *Monitor) changed(c Change) {
	if c.Topics == Links {
		signal(m.stale)
	} else {
		m.publish(c)
	}
}

// retry mends what has failed. It starts quickly again only after a quiet
// spell, so that a watch which fails as soon as it starts cannot make it spin.
func (m *Monitor) retry() {
	var delay time.Duration
	var last time.Time
	for m.await(m.broken) {
		if time.Since(last) > slowestRetry {
			delay = firstRetry
		}
		if !m.sleep(delay) {
			return
		}
		m.adjustWatches()
		m.reread()
		delay = min(2*delay, slowestRetry)
		last = time.Now()
	}
}

func (m *Monitor) setReadErr(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	before := m.failureLocked()
	m.readErr = err
	m.announceLocked(before, err)
}

func (m *Monitor) setWatchErr(topic Topic, err error) {
	if err != nil {
		err = fmt.Errorf("watching the host's %s: %w", topicNames[topic], err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	before := m.failureLocked()
	m.watchErrs[topic] = err
	m.announceLocked(before, err)
}

// failureLocked returns the gravest failure that stands.
func (m *Monitor) failureLocked() error {
	return cmp.Or(m.readErr, m.watchErrs[Links], m.watchErrs[Routes], m.watchErrs[Neighbours], m.watchErrs[Qdiscs])
}

// announceLocked follows an attempt that ended in err. It announces a failure
// that repeats only once.
func (m *Monitor) announceLocked(before, err error) {
	if err != nil {
		signal(m.broken)
	}
	now := m.failureLocked()
	if now == nil && before == nil || now != nil && before != nil && now.Error() == before.Error() {
		return
	}
	for s := range m.subscribers {
		s.post(Change{Topics: Failures, Err: now})
	}
}
