package afxdp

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
