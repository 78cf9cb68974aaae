package daemon

import (
	"maps"
	"slices"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/output"
)

// A Summary is a run's counts, as written at exit. Its keys never change.
type Summary struct {
	Backend   engine.Backend          `json:"backend"`
	Reason    string                  `json:"reason"`
	Simulated bool                    `json:"simulated"`
	Received  uint64                  `json:"received"`
	Delivered uint64                  `json:"delivered"`
	Bytes     uint64                  `json:"bytes"`
	Sent      uint64                  `json:"sent"`
	Drops     map[string]uint64       `json:"drops"`
	SendDrops map[string]uint64       `json:"send_drops"`
	Tiles     []TileSummary           `json:"tiles"`
	Flows     []FlowSummary           `json:"flows"`
	Outputs   map[string]output.Stats `json:"outputs,omitempty"`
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
		Drops: stats.Drops, SendDrops: stats.SendDrops, Flows: []FlowSummary{},
	}
	for _, t := range stats.Tiles {
		s.Tiles = append(s.Tiles, TileSummary{t.Received, t.Delivered, t.Sent})
	}
	for _, f := range stats.Flows {
		s.Flows = append(s.Flows, FlowSummary{f.Name, f.Delivered, f.Bytes})
	}
	return s
}

// Summary returns the daemon's counts so far; after Stop they are final.
func (d *Daemon) Summary() Summary {
	s := Summarize(d.Engine)
	s.Flows, s.Outputs = d.flowCounts(true), d.outputs.stats(true)
	return s
}

// flowCounts lists the flows in force, then any that a reload has removed.
func (d *Daemon) flowCounts(withRemoved bool) (counts []FlowSummary) {
	d.mu.Lock()
	defer d.mu.Unlock()
	removed := maps.Clone(d.tallies)
	for _, f := range d.flows {
		packets, bytes := d.tallies[f.Label()].sum()
		counts = append(counts, FlowSummary{f.Label(), packets, bytes})
		delete(removed, f.Label())
	}
	for _, name := range slices.Sorted(maps.Keys(removed)) {
		if packets, bytes := removed[name].sum(); withRemoved && packets > 0 {
			counts = append(counts, FlowSummary{name, packets, bytes})
		}
	}
	return counts
}
