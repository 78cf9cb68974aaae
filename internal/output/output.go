// Package output holds the places to which the daemon sends packets.
package output

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/tile"
)

// An Output takes the packets of any number of flows and tiles.
type Output interface {
	// NewHandler returns the handler for one flow on one tile, or nil if the
	// output has nothing to do for a packet.
	NewHandler(flow string, tileID int) tile.Handler
	Stats() Stats
	// Close writes out what is queued. No handler may be running.
	Close() error
}

// Stats are an output's counts. Each packet given to it ends in Sent or in Drops.
type Stats struct {
	Sent   uint64            `json:"sent"`
	Drops  map[string]uint64 `json:"drops"`
	Queued uint64            `json:"queued"`
}

// Env is what outputs are opened with.
type Env struct {
	Stdout io.Writer
	Log    *zap.Logger
	// Lossless makes a handler wait for room in a full queue, rather than drop.
	Lossless bool
}

// A Spec describes an output. Specs are comparable.
type Spec struct {
	Kind string
	File string // "-" is standard output
}

// Parse reads an output's text form.
func Parse(text string) (Spec, error) {
	kind, target, hasTarget := strings.Cut(text, ":")
	switch {
	case kind == "count" && !hasTarget:
		return Spec{Kind: kind}, nil
	case kind == "json" && !hasTarget:
		return Spec{kind, "-"}, nil
	case kind == "json" && target != "":
		return Spec{kind, target}, nil
	}
	return Spec{}, fmt.Errorf("output %q: want count or json[:FILE]", text)
}

// String returns the text form, which also names the output in statistics.
func (s Spec) String() string {
	if s.File == "" || s.File == "-" {
		return s.Kind
	}
	return s.Kind + ":" + s.File
}

// Open starts an output.
func (s Spec) Open(env Env) (Output, error) {
	env.Log = env.Log.With(zap.Stringer("output", s))
	switch s.Kind {
	case "count":
		return count{}, nil
	case "json":
		return openJSON(s.File, env)
	}
	return nil, errors.New("unknown output " + s.Kind)
}

// count leaves the counting to the engine.
type count struct{}

func (count) NewHandler(string, int) tile.Handler { return nil }
func (count) Stats() Stats                        { return Stats{} }
func (count) Close() error                        { return nil }
