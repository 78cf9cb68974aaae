package host

import (
	"net/netip"
	"sync"
)

// A Topic is a part of the host's configuration. Topics combine as bits.
type Topic uint8

// The topics.
const (
	// Links is all that is in a Link: state, addresses and queue counts.
	Links Topic = 1 << iota
	// Routes is routes, next hops and policy rules.
	Routes
	// Neighbours is the ARP and neighbour discovery tables.
	Neighbours
	// Failures tells when the monitor cannot read the host, and when it can again.
	Failures
	// Qdiscs is the queueing disciplines.
	Qdiscs
)

var topicNames = map[Topic]string{Links: "interfaces", Routes: "routes", Neighbours: "neighbours", Qdiscs: "queueing disciplines"}

// A Change tells a subscriber to look again. Changes in quick succession can share one.
type Change struct {
	Topics Topic
	// Neighbours comes with that topic, and names the entries that changed. If
	// it is nil, any may have.
	Neighbours []Neighbour
	// Err comes with Failures. It is nil once the monitor has recovered.
	Err error
}

// A Neighbour names an entry of the kernel's neighbour table.
type Neighbour struct {
	Link int
	Addr netip.Addr
}

// maxNeighbours bounds the memory that a slow subscriber holds.
const maxNeighbours = 1024

// A subscriber delivers changes on a goroutine of its own.
type subscriber struct {
	topics  Topic
	notify  func(Change)
	wake    chan struct{}
	quit    chan struct{}
	running sync.WaitGroup

	mu      sync.Mutex // guards the rest
	pending Change
	// recovered follows a failure that is still pending, so that a short one is not lost.
	recovered bool
}

func startSubscriber(topics Topic, notify func(Change)) *subscriber {
	s := &subscriber{topics: topics, notify: notify, wake: make(chan struct{}, 1), quit: make(chan struct{})}
	s.running.Go(s.run)
	return s
}

// post merges a change of one topic into what is pending. It never waits for notify.
func (s *subscriber) post(c Change) {
	if s.topics&c.Topics == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch p := &s.pending; c.Topics {
	case Failures:
		s.recovered = c.Err == nil && p.Err != nil
		if c.Err != nil {
			p.Err = c.Err
		}
	case Neighbours:
		alreadyAll := p.Topics&Neighbours != 0 && p.Neighbours == nil
		if alreadyAll || c.Neighbours == nil || len(p.Neighbours)+len(c.Neighbours) > maxNeighbours {
			p.Neighbours = nil
		} else {
			p.Neighbours = append(p.Neighbours, c.Neighbours...)
		}
	}
	s.pending.Topics |= c.Topics
	signal(s.wake)
}

func (s *subscriber) take() Change {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.pending
	s.pending = Change{}
	if s.recovered {
		s.recovered = false
		s.pending.Topics = Failures
		signal(s.wake)
	}
	return c
}

func (s *subscriber) run() {
	for {
		select {
		case <-s.quit:
			return
		case <-s.wake:
			if c := s.take(); c.Topics != 0 {
				s.notify(c)
			}
		}
	}
}

// signal wakes the reader of a channel that has room for one.
func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
