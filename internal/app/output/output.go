// Package output holds the places to which the daemon sends packets.
package output

import (
	"context"
	"io"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/app/output/file"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/tile"
)

// An Output takes the packets of any number of flows and tiles.
type Output interface {
	// NewHandler returns the handler for one flow on one tile, or nil if the
	// output has nothing to do for a packet.
	NewHandler(flow string, tileID int) tile.Handler
	// Commit puts the output in force. Packets that came earlier have waited.
	Commit()
	Stats() Stats
	// Close writes out what is queued. No handler may be running.
	Close() error
}

// Stats are an output's counts. Each packet given to it ends in Sent or in Drops.
type Stats struct {
	Sent   uint64            `json:"sent"`
	Drops  map[string]uint64 `json:"drops"`
	Queued uint64            `json:"queued"`
	// Parts has a pool's counts by destination. They add up to the others.
	Parts map[string]Stats `json:"parts,omitempty"`
	// Sequence is the verdict of the verify output.
	Sequence *stamp.Counts `json:"sequence,omitempty"`
}

// Env is what outputs are opened with.
type Env struct {
	Stdout io.Writer
	Log    *zap.Logger
	// Lossless makes a handler wait for room in a full queue, rather than drop.
	Lossless bool
	// Host tells of interfaces and addresses.
	Host *host.Monitor
	// Event, if set, counts an event, which the output also logs. Any goroutine may call it.
	Event func(kind string)
	// Group is shared by all of a daemon's outputs. Without one, an output stands alone.
	Group *Group
}

// A Group lets an output take over its predecessor's file, and stops loops that
// appear while the daemon runs. The zero value is ready to use.
type Group struct{ files file.Registry }

// SetFlows says which flows are in force. It comes before their outputs' Commit.
func (*Group) SetFlows([]FlowOutputs) {}

// EventKinds lists what outputs pass to Env.Event.
func EventKinds() []string { return nil }

// count leaves the counting to the engine.
type count struct{}

func openCount(context.Context, Spec, Env) (Output, error) { return count{}, nil }

func (count) NewHandler(string, int) tile.Handler { return nil }
func (count) Commit()                             {}
func (count) Stats() Stats                        { return Stats{} }
func (count) Close() error                        { return nil }
