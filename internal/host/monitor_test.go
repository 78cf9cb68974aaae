package host_test

import (
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
)

// A fakeHost has one link, and fails when told to.
type fakeHost struct {
	mu                sync.Mutex
	mtu               int
	readErr, watchErr error
	attempts          int // to watch
	watches           map[host.Topic]func(host.Change)
}

func (h *fakeHost) locked(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f()
}

func (h *fakeHost) Links() ([]host.Link, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return []host.Link{{MTU: h.mtu}}, h.readErr
}

func (h *fakeHost) Watch(topic host.Topic, notify func(host.Change)) (io.Closer, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.attempts++
	if h.watchErr != nil {
		return nil, h.watchErr
	}
	h.watches[topic] = notify
	return fakeWatch{h, topic}, nil
}

type fakeWatch struct {
	*fakeHost
	topic host.Topic
}

func (w fakeWatch) Close() error {
	w.locked(func() { delete(w.watches, w.topic) })
	return nil
}

// watch returns the function by which to announce a topic, or nil.
func (h *fakeHost) watch(topic host.Topic) (notify func(host.Change)) {
	h.locked(func() { notify = h.watches[topic] })
	return notify
}

func (h *fakeHost) setMTU(mtu int) {
	h.locked(func() { h.mtu = mtu })
	h.watch(host.Links)(host.Change{Topics: host.Links})
}

func (h *fakeHost) monitor(t *testing.T) *host.Monitor {
	testutil.NoLeaks(t)
	h.watches = map[host.Topic]func(host.Change){}
	m := host.NewMonitor(h)
	t.Cleanup(func() { m.Close() })
	return m
}

// A listener keeps the changes that it has heard.
type listener struct {
	t       *testing.T
	changes chan host.Change
}

func listen(t *testing.T, m *host.Monitor, topics host.Topic) *listener {
	l := &listener{t, make(chan host.Change, 1<<16)}
	t.Cleanup(m.Subscribe(topics, func(c host.Change) { l.changes <- c }))
	return l
}

// hears skips changes until one of the topic that passes the test.
func (l *listener) hears(what string, topic host.Topic, test func(host.Change) bool) {
	l.t.Helper()
	testutil.Eventually(l.t, what, func() bool {
		for len(l.changes) > 0 {
			if c := <-l.changes; c.Topics&topic != 0 && (test == nil || test(c)) {
				return true
			}
		}
		return false
	})
}

func (l *listener) hearsFailure(want error) {
	l.t.Helper()
	l.hears("a failure, or the recovery", host.Failures, func(c host.Change) bool { return errors.Is(c.Err, want) })
}

func TestAFailedDumpIsAnnouncedAndRetried(t *testing.T) {
	h := &fakeHost{mtu: 1500}
	m := h.monitor(t)
	l := listen(t, m, host.Failures)
	h.locked(func() { h.readErr = unix.ENOMEM })
	h.setMTU(9000)
	l.hearsFailure(unix.ENOMEM)
	if links, err := m.Refresh(); !errors.Is(err, unix.ENOMEM) || links[0].MTU != 1500 {
		t.Errorf("got %v, %v", links, err)
	}
	h.locked(func() { h.readErr = nil })
	l.hearsFailure(nil)
	if mtu := m.Links()[0].MTU; mtu != 9000 {
		t.Errorf("the MTU is %d", mtu)
	}
}

func TestAFailedWatchIsAnnouncedAndReplaced(t *testing.T) {
	for _, topic := range []host.Topic{host.Links, host.Routes, host.Neighbours} {
		h := &fakeHost{}
		m := h.monitor(t)
		failures, changes := listen(t, m, host.Failures), listen(t, m, topic)
		h.locked(func() { h.mtu = 9000 }) // unannounced
		h.watch(topic)(host.Change{Topics: host.Failures, Err: unix.EIO})
		failures.hearsFailure(unix.EIO)
		failures.hearsFailure(nil)
		changes.hears("what the failure may have hidden", topic, nil)
		h.locked(func() { h.mtu = 1280 })
		h.watch(topic)(host.Change{Topics: topic})
		changes.hears("the new watch", topic, nil)
	}
}

func TestAMonitorStartsWhereNetlinkIsForbidden(t *testing.T) {
	h := &fakeHost{readErr: unix.EACCES, watchErr: unix.EACCES}
	m := h.monitor(t)
	l := listen(t, m, host.Failures)
	l.hearsFailure(unix.EACCES)
	testutil.Eventually(t, "retries", func() (done bool) {
		h.locked(func() { done = h.attempts > 4 })
		return done
	})
	if len(l.changes) > 0 || len(m.Links()) > 0 {
		t.Errorf("%d more announcements, and the links %v", len(l.changes), m.Links())
	}
	h.locked(func() { h.readErr, h.watchErr = nil, nil })
	l.hearsFailure(nil)
	if len(m.Links()) != 1 || h.watch(host.Links) == nil {
		t.Errorf("after recovery the links are %v", m.Links())
	}
}

func TestASlowSubscriberHoldsUpNobodyAndMissesNothing(t *testing.T) {
	h := &fakeHost{}
	m := h.monitor(t)
	const topics = host.Links | host.Neighbours | host.Failures
	heard, resume := make(chan host.Change, 10), make(chan struct{})
	m.Subscribe(topics, func(c host.Change) {
		heard <- c
		<-resume
	})
	quick := listen(t, m, topics)
	h.setMTU(1)
	<-heard
	want := []host.Neighbour{{Link: 2}, {Link: 3}}
	for _, n := range want {
		h.setMTU(n.Link)
		quick.hears("the MTU", host.Links, nil)
		h.watch(host.Neighbours)(host.Change{Topics: host.Neighbours, Neighbours: []host.Neighbour{n}})
	}
	h.watch(host.Links)(host.Change{Topics: host.Failures, Err: unix.EIO})
	quick.hearsFailure(nil)
	close(resume)
	if c := <-heard; c.Topics != topics || !errors.Is(c.Err, unix.EIO) || !slices.Equal(c.Neighbours, want) {
		t.Errorf("the merged change is %+v", c)
	}
	if c := <-heard; c.Topics != host.Failures || c.Err != nil {
		t.Errorf("the recovery is %+v", c)
	}
}

func TestTooManyNeighboursStandForAll(t *testing.T) {
	h := &fakeHost{}
	l := listen(t, h.monitor(t), host.Neighbours)
	h.watch(host.Neighbours)(host.Change{Topics: host.Neighbours, Neighbours: make([]host.Neighbour, 5000)})
	l.hears("a change of all", host.Neighbours, func(c host.Change) bool { return c.Neighbours == nil })
}

func TestTopicsAreWatchedOnlyWhileWanted(t *testing.T) {
	h := &fakeHost{}
	m := h.monitor(t)
	watched := func(want host.Topic) {
		t.Helper()
		for _, topic := range []host.Topic{host.Links, host.Routes, host.Neighbours} {
			if got := h.watch(topic) != nil; got != (want&topic != 0) {
				t.Errorf("topic %d watched: %v; want topics %d", topic, got, want)
			}
		}
	}
	watched(host.Links)
	cancelBoth := m.Subscribe(host.Routes|host.Neighbours, func(host.Change) {})
	cancelRoutes := m.Subscribe(host.Routes, func(host.Change) {})
	watched(host.Links | host.Routes | host.Neighbours)
	cancelBoth()
	watched(host.Links | host.Routes)
	testutil.Check(t, m.Close())
	cancelRoutes()
	m.Subscribe(host.Routes, func(host.Change) {})()
	watched(0)
}
