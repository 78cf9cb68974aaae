// Package undo releases resources in the reverse of the order they were made.
package undo

import (
	"errors"
	"slices"
)

// A Stack holds the steps that undo a set-up.
type Stack []func() error

// Push adds a step.
func (s *Stack) Push(step func() error) { *s = append(*s, step) }

// Run runs every step, newest first, even after one fails, and empties the stack.
func (s *Stack) Run() error {
	var errs []error
	for _, step := range slices.Backward(*s) {
		errs = append(errs, step())
	}
	*s = nil
	return errors.Join(errs...)
}
