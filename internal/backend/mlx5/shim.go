package mlx5

import (
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// Steer replaces the rules of its last call.
func (d *Device) Steer(rules []flow.Rule, scope *backend.Scope) error {
	if err := d.SetScope(scope); err != nil {
		return err
	}
	if err := d.Add(rules); err != nil {
		return err
	}
	old := d.steered
	d.steered = slices.Clone(rules)
	return d.Remove(old)
}

// Repair is Halt, drain and Restart.
func (d *Device) Repair(tile int, drain func()) error {
	if err := d.Halt(tile); err != nil {
		return err
	}
	if d.tiles[tile].halted != noRepair {
		d.tiles[tile].rx.Drain(drain)
	}
	return d.Restart(tile)
}

// Claim is Info().Widen.
func (d *Device) Claim(f flow.Rule) []flow.Rule { return d.info.Widen(f) }
