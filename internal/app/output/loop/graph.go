// Package loop finds outputs that feed a flow back into itself.
package loop

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
)

// A Flow is its rules, and the texts of its outputs.
type Flow struct {
	Name    string
	Rules   []flow.Rule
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

// A receiver is one of a flow's rules.
type receiver struct {
	flow int
	rule *flow.Rule
}

// maxSources bounds the work of a search. A flow whose rules name more sources
// counts as taking any.
const maxSources = 256

// A graph has the flows as its nodes.
type graph struct {
	flows []Flow
	local []netip.Prefix
	// sources has, by flow, the addresses that its packets come from, or nil for any.
	sources [][]netip.Prefix
	// byDestination lists the rules by their address, which may be zero, and their
	// port, which is 0 for any or for a range.
	byDestination map[netip.AddrPort][]receiver

	edges   [][]edge         // by flow
	cut     map[*Target]bool // their edges are ignored
	acyclic []bool           // by flow: no cycle can be reached from it
	onPath  []bool
	root    int // where the search goes on
}

func newGraph(flows []Flow, links []host.Link) *graph {
	g := &graph{flows: flows, local: localPrefixes(links), byDestination: map[netip.AddrPort][]receiver{}}
	for i, f := range flows {
		sources := map[netip.Prefix]bool{}
		for r := range f.Rules {
			rule := &f.Rules[r]
			m := classify.Lower(*rule)
			sources[m.Inner.Src] = true
			key := netip.AddrPortFrom(m.Inner.Dst, rule.Port)
			if rule.LastPort != 0 {
				key = netip.AddrPortFrom(m.Inner.Dst, 0)
			}
			g.byDestination[key] = append(g.byDestination[key], receiver{i, rule})
		}
		if sources[netip.Prefix{}] || len(sources) > maxSources {
			clear(sources)
		}
		g.sources = append(g.sources, slices.Collect(maps.Keys(sources)))
	}
	return g
}

// receivers returns the rules that may take what is sent to dst. A rule that names
// another host's address is among them, as a mirror port brings that traffic back.
func (g *graph) receivers(dst netip.AddrPort) (rules []receiver) {
	if !dst.IsValid() {
		return nil
	}
	addrs := []netip.Addr{dst.Addr()}
	if dst.Addr().IsMulticast() || contains(g.local, dst.Addr()) {
		addrs = append(addrs, netip.Addr{})
	}
	for _, addr := range addrs {
		rules = append(rules, g.byDestination[netip.AddrPortFrom(addr, dst.Port())]...)
		for _, r := range g.byDestination[netip.AddrPortFrom(addr, 0)] {
			if r.rule.LastPort == 0 || r.rule.Port <= dst.Port() && dst.Port() <= r.rule.LastPort {
				rules = append(rules, r)
			}
		}
	}
	return rules
}

// connect makes the edges, and starts the search anew.
func (g *graph) connect(targets map[string][]*Target) {
	type candidate struct {
		target *Target
		flow   int
		match  classify.Match
	}
	candidates := map[string][]candidate{} // by output, as many flows may share one
	for text, list := range targets {
		for _, t := range list {
			for _, r := range g.receivers(t.Addr) {
				candidates[text] = append(candidates[text], candidate{t, r.flow, classify.Lower(*r.rule)})
			}
		}
	}
	g.edges = make([][]edge, len(g.flows))
	for from, f := range g.flows {
		for o, text := range f.Outputs {
			var last edge // a flow's rules follow each other, and one edge does for them all
			for i := range candidates[text] {
				c := &candidates[text][i]
				e := edge{from: from, to: c.flow, output: o, target: c.target}
				if e != last && c.match.CouldTake(c.target.Addr, g.sentFrom(from, c.target)) {
					g.edges[from] = append(g.edges[from], e)
					last = e
				}
			}
		}
	}
	g.cut = map[*Target]bool{}
	g.acyclic = make([]bool, len(g.flows))
	g.onPath = make([]bool, len(g.flows))
	g.root = 0
}

// sentFrom returns the addresses from which a flow sends to a target, or nil for any.
func (g *graph) sentFrom(from int, t *Target) []netip.Prefix {
	if t.KeepSource {
		return g.sources[from]
	}
	return g.local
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
