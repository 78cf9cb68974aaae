package classify

import (
	"github.com/millrace-io/millrace/flow"
)

// A carrier is what a datagram arrives in: a kind of tunnel or none, and for a
// tunnel over UDP its outer port.
type carrier struct {
	port   uint16
	tunnel flow.Tunnel
}

func (m *Match) carrier() carrier { return carrier{m.Outer.Port, m.Tunnel.Kind} }

// A ruleSet is the rules of one carrier. Its arrays are indexed by familyIndex.
type ruleSet struct {
	carrier
	ports   [2]*Ports
	whole   [2]*group // by the family of the outer header
	entries int
}

var noRules = ruleSet{ports: [2]*Ports{noPorts, noPorts}}

func familyIndex(v6 bool) int {
	if v6 {
		return 1
	}
	return 0
}

// rulesOf returns a set that the caller must not write.
func (t *Table) rulesOf(c carrier) *ruleSet {
	if c.port == 0 && int(c.tunnel) < len(t.overIP) {
		return &t.overIP[c.tunnel]
	}
	if at, ok := t.findOverUDP(c); ok {
		return &t.overUDP[at]
	}
	return &noRules
}

// findOverUDP returns where c is in t.overUDP, or would be.
func (t *Table) findOverUDP(c carrier) (at int, ok bool) {
	// The search is written out, since it runs for each packet on the general path.
	for end := len(t.overUDP); at < end; {
		middle := (at + end) / 2
		if set := &t.overUDP[middle]; set.port < c.port || set.port == c.port && set.tunnel < c.tunnel {
			at = middle + 1
		} else {
			end = middle
		}
	}
	return at, at < len(t.overUDP) && t.overUDP[at].carrier == c
}

// tunnelsOn returns the rules of the tunnels over UDP on some ports.
func (t *Table) tunnelsOn(ports portRange) []ruleSet {
	if len(t.overUDP) == 0 {
		return nil
	}
	from, _ := t.findOverUDP(carrier{port: ports.first})
	to := from
	for to < len(t.overUDP) && t.overUDP[to].port <= ports.last {
		to++
	}
	return t.overUDP[from:to]
}

// Opens returns the tunnel that a rule names on a UDP port, if any. Where rules
// name both VXLAN and Geneve, it returns VXLAN.
func (t *Table) Opens(port uint16) flow.Tunnel {
	for ; t != nil; t = t.fallback {
		if sets := t.tunnelsOn(portRange{port, port}); len(sets) > 0 {
			return sets[0].tunnel
		}
	}
	return flow.NoTunnel
}
