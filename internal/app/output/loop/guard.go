package loop

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/host"
)

// A Guard stops loops that appear while the daemon runs, because a name or an
// address has moved. The zero value is ready to use.
type Guard struct {
	// subscription is taken before mu, and never by the monitor's calls, which
	// unsubscribe waits for.
	subscription sync.Mutex
	unsubscribe  func()

	mu      sync.Mutex
	monitor *host.Monitor // nil while there is no sender
	flows   []Flow
	graph   *graph // nil before the first search
	senders map[*Sender]bool
}

// A Sender is a target under guard.
type Sender struct {
	guard   *Guard
	output  string
	report  func(path string)
	stopped atomic.Bool

	// The guard's lock covers these.
	target Target
	feeds  bool // at the last search it was sending to some flow
}

// Watch guards one target of an output. Report is called with a loop's path when
// the sender is stopped, and with "" when it may go on. All of a guard's senders
// must have the same monitor.
func (g *Guard) Watch(monitor *host.Monitor, output string, keepSource bool, report func(path string)) *Sender {
	s := &Sender{guard: g, output: output, report: report, target: Target{KeepSource: keepSource}}
	g.subscription.Lock()
	defer g.subscription.Unlock()
	if g.unsubscribe == nil {
		g.unsubscribe = monitor.Subscribe(host.Links, g.linksChanged)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.senders == nil {
		g.senders = map[*Sender]bool{}
	}
	g.monitor = monitor
	g.senders[s] = true
	return s
}

// SetFlows says which flows are in force. It follows the Watch of their targets.
func (g *Guard) SetFlows(flows []Flow) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.flows = flows
	g.graph = nil
	if g.monitor != nil {
		g.graph = newGraph(flows, g.monitor.Links())
		g.search()
	}
}

func (g *Guard) linksChanged(host.Change) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.graph == nil {
		return
	}
	if local := localPrefixes(g.monitor.Links()); !slices.Equal(local, g.graph.local) {
		g.graph.local = local
		g.search()
	}
}

// search stops one sender in each loop, and releases the others.
func (g *Guard) search() {
	targets := map[string][]*Target{}
	senderOf := map[*Target]*Sender{}
	for s := range g.senders {
		targets[s.output] = append(targets[s.output], &s.target)
		senderOf[&s.target] = s
	}
	g.graph.connect(targets)
	paths := map[*Sender]string{}
	for cycle := g.graph.nextCycle(); cycle != nil; cycle = g.graph.nextCycle() {
		culprit := slices.MaxFunc(cycle, func(a, b edge) int { return senderOf[a.target].blame() - senderOf[b.target].blame() })
		g.graph.cut[culprit.target] = true
		paths[senderOf[culprit.target]] = g.graph.describe(cycle)
	}
	inForce := map[string]bool{}
	for _, f := range g.flows {
		for _, text := range f.Outputs {
			inForce[text] = true
		}
	}
	for s := range g.senders {
		path, stop := paths[s]
		s.feeds = len(g.graph.receivers(s.target.Addr)) > 0
		// A removed output keeps its verdict for what it still has queued.
		if inForce[s.output] && s.stopped.Swap(stop) != stop {
			s.report(path)
		}
	}
}

// blame ranks the senders in a loop, so that those which worked before go on working.
func (s *Sender) blame() int {
	switch {
	case s.stopped.Load():
		return 2
	case !s.feeds:
		return 1
	}
	return 0
}

// MoveTo sets the address. Stopped has its verdict on that address by the return.
func (s *Sender) MoveTo(addr netip.AddrPort) {
	g := s.guard
	g.mu.Lock()
	defer g.mu.Unlock()
	mattered := s.feeds
	s.target.Addr = addr
	s.feeds = false
	if g.graph != nil && (mattered || len(g.graph.receivers(addr)) > 0) {
		g.search()
	}
}

// Stopped reports whether sending would feed a loop.
func (s *Sender) Stopped() bool { return s.stopped.Load() }

// Close ends the watch.
func (s *Sender) Close() {
	g := s.guard
	g.subscription.Lock()
	defer g.subscription.Unlock()
	g.mu.Lock()
	delete(g.senders, s)
	last := len(g.senders) == 0
	if last {
		g.monitor = nil
		g.graph = nil
	}
	g.mu.Unlock()
	if last && g.unsubscribe != nil {
		g.unsubscribe()
		g.unsubscribe = nil
	}
}
