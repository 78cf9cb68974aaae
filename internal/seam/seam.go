// Package seam names what millrace's own commands and tests may do with an engine
// beyond its public API. engine.Config and engine.Engine each embed a type from
// here whose members are unexported, so users see none of it.
package seam

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/host"
)

// Options are the settings that engine.Config does not export.
type Options struct {
	// Host is a monitor to share. The engine opens its own if it is nil.
	Host *host.Monitor
	// Cards, if there are any, replace the host: the engine opens no socket.
	Cards []Card
}

// InConfig is embedded in engine.Config.
type InConfig struct{ options Options }

func (c *InConfig) seamOptions() *Options { return &c.options }

// A Config is an *engine.Config.
type Config interface{ seamOptions() *Options }

// OptionsOf returns a configuration's unexported settings, to read or to set.
func OptionsOf(c Config) *Options { return c.seamOptions() }

// Plug makes a card available to an engine, and returns its interface's name.
func Plug(c Config, card Card) string {
	o := c.seamOptions()
	o.Cards = append(o.Cards[:len(o.Cards):len(o.Cards)], card)
	return card.Interface()
}

// Parts are the insides of an open engine.
type Parts struct {
	// Reach into a tile only through its Do.
	Tiles []*loop.Tile
	// Sockets is nil on memif and on simulated cards.
	Sockets backend.Sockets
}

// InEngine is embedded in engine.Engine.
type InEngine struct{ parts Parts }

func (e *InEngine) seamParts() *Parts { return &e.parts }

// An Engine is an *engine.Engine.
type Engine interface{ seamParts() *Parts }

// PartsOf returns an engine's insides, which only engine.Open may set.
func PartsOf(e Engine) *Parts { return e.seamParts() }

// Tiles returns an engine's tiles.
func Tiles(e Engine) []*loop.Tile { return e.seamParts().Tiles }
