package samplicator

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/classify"
)

// A network is a prefix, and the receivers of every line that matches all of it.
type network struct {
	prefix  netip.Prefix
	number  int // of its first line
	outputs []output.Spec
	origins []int // for each output, the line that named it
}

func (n *network) holds(p netip.Prefix) bool {
	return !n.prefix.IsValid() || n.prefix.Contains(p.Addr())
}

// A group is a flow: the networks that have the same receivers.
type group struct {
	daemon.Flow
	origins []int
	nested  bool // one of its networks lies within another
}

// group makes the flows. In samplicator every matching line applies, and here only
// the longest prefix. So each network also gets the receivers of those around it.
func (c *converter) group() ([]group, error) {
	// This order puts every sender first, and a network before those within it.
	slices.SortStableFunc(c.lines, func(a, b line) int {
		return cmp.Or(a.senders.Addr().Compare(b.senders.Addr()), cmp.Compare(a.senders.Bits(), b.senders.Bits()))
	})
	var groups []group
	var around []network
	byOutputs := map[string]int{} // indexes into groups
	c.outputs = 0
	for lines := c.lines; len(lines) > 0; {
		n := network{prefix: lines[0].senders, number: lines[0].number}
		for len(around) > 0 && !around[len(around)-1].holds(n.prefix) {
			around = around[:len(around)-1]
		}
		nested := len(around) > 0
		if nested {
			n.outputs = slices.Clone(around[len(around)-1].outputs)
			n.origins = slices.Clone(around[len(around)-1].origins)
		}
		for ; len(lines) > 0 && lines[0].senders == n.prefix; lines = lines[1:] {
			if c.merge(&n, lines[0]); len(n.outputs) > maxReceivers {
				return nil, c.errorAt(lines[0].number, errTooManyReceivers)
			}
		}
		around = append(around, n)

		key := setKey(n.outputs)
		i, found := byOutputs[key]
		if !found || len(groups[i].Rules) == classify.MaxFlows {
			if err := c.countOutputs(n.outputs, len(n.outputs)); err != nil {
				return nil, c.errorAt(n.number, err)
			}
			i = len(groups)
			byOutputs[key] = i
			groups = append(groups, group{Flow: daemon.Flow{Name: nameOf(n.prefix), Outputs: n.outputs}, origins: n.origins})
		}
		rule := c.listen
		rule.Src = n.prefix
		groups[i].Rules = append(groups[i].Rules, rule)
		groups[i].nested = groups[i].nested || nested
	}
	return groups, c.checkLoops(groups)
}

// merge adds those of a line's receivers that the network lacks.
func (c *converter) merge(n *network, l line) {
	warned := false
	for _, spec := range l.receivers {
		if i := slices.Index(n.outputs, spec); i < 0 {
			n.outputs = append(n.outputs, spec)
			n.origins = append(n.origins, l.number)
		} else if !warned {
			c.warn(l.number, "%v already gets these packets, from %s; samplicator sends it two copies, and this sends one", spec, c.place(n.origins[i]))
			warned = true
		}
	}
}

func setKey(outputs []output.Spec) string {
	set := make(map[string]bool, len(outputs))
	for _, spec := range outputs {
		set[spec.String()] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(set)), " ")
}

func nameOf(p netip.Prefix) string {
	switch {
	case !p.IsValid():
		return "any sender"
	case p.IsSingleIP():
		return p.Addr().String()
	}
	return p.String()
}

func (c *converter) checkLoops(groups []group) error {
	flows := make([]daemon.Flow, len(groups))
	for i, g := range groups {
		flows[i] = g.Flow
	}
	err := daemon.Check(flows)
	if blamed := new(output.CheckError); errors.As(err, &blamed) {
		return c.errorAt(groups[blamed.Flow].origins[blamed.Output], fmt.Errorf("%w; give samplicator's own -p and -s, if it has them", err))
	}
	return err
}

// format writes the file. Rules, outputs and names are all ASCII, which Go and TOML quote alike.
func (c *converter) format(groups []group) string {
	var text strings.Builder
	text.WriteString("# Converted by millrace import samplicator.\nversion = 1\n\n")
	text.WriteString("# Name the interface to bypass the kernel.\n#interface = \"eth0\"\n")
	const defaultBuffer = 16 << 20 // a smaller one would only lose more
	if c.Buffer > defaultBuffer {
		fmt.Fprintf(&text, "\nreceive_buffer = %d\n", c.Buffer)
	}
	if slices.ContainsFunc(groups, func(g group) bool { return g.nested }) {
		text.WriteString("\n# Only the rule with the longest src= takes a packet. So each flow also lists the\n")
		text.WriteString("# receivers of the networks around its own.\noverlap = \"specific\"\n")
	}
	for _, g := range groups {
		if len(g.Rules) == 1 {
			fmt.Fprintf(&text, "\n[[flow]]\nname = %q\nrule = %q\n", g.Name, g.Rules[0])
		} else {
			fmt.Fprintf(&text, "\n[[flow]]\nname = \"%s and others\"\n", g.Name)
			writeList(&text, "rules", g.Rules)
		}
		writeList(&text, "outputs", g.Outputs)
	}
	return text.String()
}

func writeList[T fmt.Stringer](text *strings.Builder, key string, items []T) {
	if len(items) == 1 {
		fmt.Fprintf(text, "%s = [%q]\n", key, items[0].String())
		return
	}
	fmt.Fprintf(text, "%s = [\n", key)
	for _, item := range items {
		fmt.Fprintf(text, "  %q,\n", item.String())
	}
	text.WriteString("]\n")
}
