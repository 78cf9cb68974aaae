package daemon

import (
	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/output"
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
	s.Outputs = map[string]output.Stats{}
	for spec, out := range d.outputs {
		if stats := out.Stats(); stats.Drops != nil {
			s.Outputs[spec.String()] = stats
		}
	}
	return s
}
