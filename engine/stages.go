package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/undo"
)

// rulesPerStep bounds the work between two looks at whether a change must end,
// and the time for which a change holds a device's lock.
const rulesPerStep = 256

// A stage is some rules, and one place that must know of them. The place counts its
// rules, so one that both an old and a new flow need stays. Its add is all or nothing.
type stage struct {
	rules       []flow.Rule
	add, remove func([]flow.Rule) error
}

// holding returns the stages that reserve a rule's traffic without taking any.
// These are where a change usually fails, as when another program has the port.
func (e *Engine) holding(rules []flow.Rule) (stages []stage) {
	if s := e.sockets; s != nil {
		stages = append(stages, stage{rules, s.Bind, func(rules []flow.Rule) error {
			s.Release(rules)
			return nil
		}})
	}
	for _, d := range e.devices {
		if d.claims != nil {
			stages = append(stages, d.claiming(rules))
		}
	}
	return stages
}

// steering returns the stages that bring a rule's packets to the tiles. Sockets need
// every rule, as for the sources of a group. Devices need only their union.
func (e *Engine) steering(rules, union []flow.Rule) (stages []stage) {
	if s := e.sockets; s != nil {
		stages = append(stages, stage{rules, s.Add, s.Remove})
	}
	for _, d := range e.devices {
		stages = append(stages, stage{union, d.add, d.remove})
	}
	return stages
}

// addTo adds the rules of all the stages, or of none.
func (e *Engine) addTo(ctx context.Context, stages []stage) error {
	var back undo.Stack
	for _, s := range stages {
		for step := range slices.Chunk(s.rules, rulesPerStep) {
			err := e.interruption(ctx)
			if err == nil {
				err = s.add(step)
			}
			if err != nil {
				return errors.Join(err, back.Run())
			}
			back.Push(func() error { return s.remove(step) })
		}
	}
	return nil
}

// removeFrom goes through the stages backwards, and on after an error. It returns the first.
func removeFrom(stages []stage) (first error) {
	for _, s := range slices.Backward(stages) {
		for step := range slices.Chunk(s.rules, rulesPerStep) {
			first = cmp.Or(first, s.remove(step))
		}
	}
	return first
}
