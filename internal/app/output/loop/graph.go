// Package loop finds outputs that feed a flow back into itself.
package loop

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
)

// A Flow is a rule, and the texts of its outputs.
type Flow struct {
	Name    string
	Rule    flow.Rule
	Outputs []string
}

// A Target is where an output sends datagrams.
type Target struct {
	Addr       netip.AddrPort // not valid while its name has no address
	KeepSource bool
}

// A Loop is closed by flows[Flow].Outputs[Output].
type Loop struct {
	Flow, Output int
	Path         string // such as "a" -> "b" -> "a"
}

// Find returns a loop, or nil. The targets are listed by the text of their output.
func Find(flows []Flow, targets map[string][]*Target, links []host.Link) *Loop {
	g := newGraph(flows, links)
	g.connect(targets)
	cycle := g.nextCycle()
	if cycle == nil {
		return nil
	}
	last := cycle[len(cycle)-1]
	return &Loop{Flow: last.from, Output: last.output, Path: g.describe(cycle)}
}

// IsLocal reports whether an address is this host's.
func IsLocal(links []host.Link, addr netip.Addr) bool { return contains(localPrefixes(links), addr) }

func localPrefixes(links []host.Link) []netip.Prefix {
	local := []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}
	for _, l := range links {
		for _, p := range l.Addrs {
			local = append(local, netip.PrefixFrom(p.Addr(), p.Addr().BitLen()))
		}
	}
	return local
}

func contains(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// An edge says that one of a flow's outputs sends to another flow.
type edge struct {
	from, to int
	output   int
	target   *Target
}

// A graph has the flows as its nodes.
type graph struct {
	flows   []Flow
	matches []classify.Match
	local   []netip.Prefix
	// byDestination lists the flows by their address and port, either of which may be zero.
	byDestination map[netip.AddrPort][]int

	edges   [][]edge         // by flow
	cut     map[*Target]bool // their edges are ignored
	acyclic []bool           // by flow: no cycle can be reached from it
	onPath  []bool
	root    int // where the search goes on
}

func newGraph(flows []Flow, links []host.Link) *graph {
	g := &graph{flows: flows, local: localPrefixes(links), byDestination: map[netip.AddrPort][]int{}}
	for i, f := range flows {
		m := classify.Lower(f.Rule)
		g.matches = append(g.matches, m)
		key := netip.AddrPortFrom(m.Inner.Dst, m.Inner.Port)
		g.byDestination[key] = append(g.byDestination[key], i)
	}
	return g
}

// receivers returns the flows that may take what is sent to dst. A rule that names
// another host's address is among them, as a mirror port brings that traffic back.
func (g *graph) receivers(dst netip.AddrPort) (flows []int) {
	if !dst.IsValid() {
		return nil
	}
	addrs := []netip.Addr{dst.Addr()}
	if dst.Addr().IsMulticast() || contains(g.local, dst.Addr()) {
		addrs = append(addrs, netip.Addr{})
	}
	for _, addr := range addrs {
		flows = append(flows, g.byDestination[netip.AddrPortFrom(addr, dst.Port())]...)
		flows = append(flows, g.byDestination[netip.AddrPortFrom(addr, 0)]...)
	}
	return flows
}

// connect makes the edges, and starts the search anew.
func (g *graph) connect(targets map[string][]*Target) {
	candidates := map[string][]edge{} // by output, as many flows may share one
	for text, list := range targets {
		for _, t := range list {
			for _, to := range g.receivers(t.Addr) {
				candidates[text] = append(candidates[text], edge{to: to, target: t})
			}
		}
	}
	g.edges = make([][]edge, len(g.flows))
	for from, f := range g.flows {
		for o, text := range f.Outputs {
			for _, e := range candidates[text] {
				if g.matches[e.to].CouldTake(e.target.Addr, g.sources(from, e.target)) {
					g.edges[from] = append(g.edges[from], edge{from: from, to: e.to, output: o, target: e.target})
				}
			}
		}
	}
	g.cut = map[*Target]bool{}
	g.acyclic = make([]bool, len(g.flows))
	g.onPath = make([]bool, len(g.flows))
	g.root = 0
}

// sources returns the addresses from which a flow sends to a target, or nil for any.
func (g *graph) sources(from int, t *Target) []netip.Prefix {
	if !t.KeepSource {
		return g.local
	}
	if src := g.matches[from].Inner.Src; src.IsValid() {
		return []netip.Prefix{src}
	}
	return nil
}

// nextCycle returns the same cycle until one of its targets is cut.
func (g *graph) nextCycle() []edge {
	for ; g.root < len(g.flows); g.root++ {
		if cycle := g.search(g.root, nil); cycle != nil {
			return cycle
		}
	}
	return nil
}

func (g *graph) search(from int, path []edge) (cycle []edge) {
	if g.acyclic[from] {
		return nil
	}
	if g.onPath[from] {
		return path[slices.IndexFunc(path, func(e edge) bool { return e.from == from }):]
	}
	g.onPath[from] = true
	defer func() { g.onPath[from] = false }()
	for _, e := range g.edges[from] {
		if g.cut[e.target] {
			continue
		}
		if cycle := g.search(e.to, append(path, e)); cycle != nil {
			return cycle
		}
	}
	g.acyclic[from] = true
	return nil
}

func (g *graph) describe(cycle []edge) string {
	names := []string{strconv.Quote(g.flows[cycle[0].from].Name)}
	for _, e := range cycle {
		names = append(names, strconv.Quote(g.flows[e.to].Name))
	}
	return strings.Join(names, " -> ")
}
