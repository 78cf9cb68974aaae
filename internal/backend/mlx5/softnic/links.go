package softnic

import (
	"io"
	"net/netip"
	"slices"
	"sync"

	"github.com/millrace-io/millrace/internal/host"
)

// Links implements [sys.Kernel].
func (c *Card) Links() ([]host.Link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.enter(ListLinks); err != nil {
		return nil, err
	}
	return []host.Link{{
		Index: c.cfg.LinkIndex, Name: c.name, MAC: c.cfg.MAC, MTU: c.cfg.MTU,
		Up: true, Carrier: c.carrier, Ethernet: true, Addrs: slices.Clone(c.addrs),
	}}, nil
}

// SetLink gives or takes the carrier. Without one, no frame comes or goes.
func (c *Card) SetLink(up bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.carrier == up {
		return
	}
	c.carrier = up
	event := uint32(eventPortDown)
	if up {
		event = eventPortUp
	}
	for _, ctx := range c.contexts {
		ctx.report(portNumber, event)
	}
	c.linksChanged()
}

// SetAddrs replaces the interface's addresses.
func (c *Card) SetAddrs(addrs []netip.Prefix) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.addrs = slices.Clone(addrs)
	c.linksChanged()
}

func (c *Card) linksChanged() {
	for _, w := range c.watchers {
		nudge(w.pending)
	}
}

func nudge(ch chan struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

type watcher struct {
	card          *Card
	pending, done chan struct{}
	once          sync.Once
}

// Watch implements [sys.Kernel]. The card's host has only links to change.
// Changes in quick succession can share a call.
func (c *Card) Watch(topic host.Topic, notify func(host.Change)) (io.Closer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.enter(WatchLinks); err != nil {
		return nil, err
	}
	w := &watcher{card: c, pending: make(chan struct{}, 1), done: make(chan struct{})}
	c.watchers = append(c.watchers, w)
	go func() {
		defer close(w.done)
		for range w.pending {
			if topic&host.Links != 0 {
				notify(host.Change{Topics: host.Links})
			}
		}
	}()
	return w, nil
}

func (w *watcher) Close() error {
	w.once.Do(func() {
		w.card.mu.Lock()
		defer w.card.mu.Unlock()
		w.card.watchers = without(w.card.watchers, w)
		close(w.pending)
	})
	<-w.done
	return nil
}

// without returns a new slice, so that a loop over the old one can go on.
func without[T comparable](s []T, v T) []T {
	return slices.DeleteFunc(slices.Clone(s), func(e T) bool { return e == v })
}
