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

// A stage is one place that must know of a rule. It counts its rules, so one that
// both an old and a new flow need stays. Its add is all or nothing.
type stage struct {
	add, remove func([]flow.Rule) error
}

// holding returns the stages that reserve a rule's traffic without taking any.
// These are where a change usually fails, as when another program has the port.
func (e *Engine) holding() (stages []stage) {
	if s := e.sockets; s != nil {
		stages = append(stages, stage{s.Bind, func(rules []flow.Rule) error {
			s.Release(rules)
			return nil
		}})
	}
	for _, d := range e.devices {
		if d.claims != nil {
			stages = append(stages, d.claiming())
		}
	}
	return stages
}

// steering returns the stages that bring a rule's packets to the tiles.
func (e *Engine) steering() (stages []stage) {
	if s := e.sockets; s != nil {
		stages = append(stages, stage{s.Add, s.Remove})
	}
	for _, d := range e.devices {
		stages = append(stages, stage{d.add, d.remove})
	}
	return stages
}

// addTo adds rules to all of the stages, or to none.
func (e *Engine) addTo(ctx context.Context, stages []stage, rules []flow.Rule) error {
	var back undo.Stack
	for _, s := range stages {
		for step := range slices.Chunk(rules, rulesPerStep) {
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
func removeFrom(stages []stage, rules []flow.Rule) (first error) {
	for _, s := range slices.Backward(stages) {
		for step := range slices.Chunk(rules, rulesPerStep) {
			first = cmp.Or(first, s.remove(step))
		}
	}
	return first
}
