package daemon

import (
	"maps"
	"slices"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/output"
)

// A Summary is a run's counts, as written at exit. Its keys never change.
type Summary struct {
	Backend   engine.Backend    `json:"backend"`
	Reason    string            `json:"reason"`
	Simulated bool              `json:"simulated"`
	Received  uint64            `json:"received"`
	Delivered uint64            `json:"delivered"`
	Bytes     uint64            `json:"bytes"`
	Sent      uint64            `json:"sent"`
	Drops     map[string]uint64 `json:"drops"`
	SendDrops map[string]uint64 `json:"send_drops"`
	Ports     []PortSummary     `json:"ports"`
	Tiles     []TileSummary     `json:"tiles"`
	Flows     []FlowSummary     `json:"flows"`
	// CardMatched has, by flow, the packets that a card counted for its present rules.
	CardMatched map[string]uint64       `json:"card_matched,omitempty"`
	Outputs     map[string]output.Stats `json:"outputs,omitempty"`
}

// A PortSummary is one interface's part of a Summary. It counts the device's rings,
// and so nothing that passes through kernel sockets.
type PortSummary struct {
	Interface string            `json:"interface"`
	Backend   engine.Backend    `json:"backend"`
	Reason    string            `json:"reason"`
	Received  uint64            `json:"received"`
	Sent      uint64            `json:"sent"`
	Drops     map[string]uint64 `json:"drops"`
	// These are the port's own, for all of its traffic, and are no part of Drops.
	Discards      uint64 `json:"discards"`
	PauseSent     uint64 `json:"pause_sent"`
	PauseReceived uint64 `json:"pause_received"`
}

// A TileSummary is one tile's part of a Summary.
type TileSummary struct {
	Received  uint64 `json:"received"`
	Delivered uint64 `json:"delivered"`
	Sent      uint64 `json:"sent"`
}

// A FlowSummary is one flow's part of a Summary.
type FlowSummary struct {
	Name      string `json:"name"`
	Delivered uint64 `json:"delivered"`
	Bytes     uint64 `json:"bytes"`
}

// Summarize returns an engine's counts so far.
func Summarize(e *engine.Engine) Summary {
	info, stats := e.Info(), e.Stats()
	s := Summary{
		Backend: info.Backend, Reason: info.Reason, Simulated: info.Simulated,
		Received: stats.Received, Delivered: stats.Delivered, Bytes: stats.Bytes, Sent: stats.Sent,
		Drops: stats.Drops, SendDrops: stats.SendDrops, Ports: []PortSummary{}, Flows: []FlowSummary{},
		CardMatched: stats.Matched,
	}
	for i, p := range info.Ports {
		counts := stats.Ports[i]
		s.Ports = append(s.Ports, PortSummary{
			Interface: p.Interface, Backend: p.Backend, Reason: p.Reason, Received: counts.Received, Sent: counts.Sent, Drops: counts.Drops,
			Discards: counts.Discards, PauseSent: counts.PauseSent, PauseReceived: counts.PauseReceived,
		})
	}
	for _, t := range stats.Tiles {
		s.Tiles = append(s.Tiles, TileSummary{t.Received, t.Delivered, t.Sent})
	}
	for _, f := range stats.Flows {
		s.Flows = append(s.Flows, FlowSummary{f.Name, f.Delivered, f.Bytes})
	}
	return s
}

// Summary returns the daemon's counts so far; after Stop they are final. It lists
// the flows in force, and then those that had traffic before a reload removed them.
func (d *Daemon) Summary() Summary {
	d.mu.RLock()
	defer d.mu.RUnlock()
	s := Summarize(d.Engine)
	s.Outputs = d.outputs.stats(true)
	byName := maps.Clone(d.removed)
	for _, f := range s.Flows {
		addFlowCounts(byName, f)
	}
	s.Flows = s.Flows[:0]
	for _, f := range d.flows {
		name := f.Label()
		s.Flows = append(s.Flows, FlowSummary{name, byName[name].Delivered, byName[name].Bytes})
		delete(byName, name)
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		s.Flows = append(s.Flows, byName[name])
	}
	return s
}

// addFlowCounts skips a flow that had no traffic.
func addFlowCounts(byName map[string]FlowSummary, more FlowSummary) {
	if more.Delivered == 0 {
		return
	}
	sum := byName[more.Name]
	byName[more.Name] = FlowSummary{more.Name, sum.Delivered + more.Delivered, sum.Bytes + more.Bytes}
}
