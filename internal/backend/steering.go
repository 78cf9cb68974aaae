package backend

import (
	"errors"
	"fmt"
	"slices"

	"github.com/millrace-io/millrace/flow"
)

// A SteeringTable is where a device looks packets up: a card's flow table, or
// the XDP program's maps. E is one of its entries.
type SteeringTable[E comparable] interface {
	// RuleEntries returns the entries that take a rule's packets, and
	// ScopeEntries those that a scope needs whatever the rules. Equal arguments
	// must give equal results.
	RuleEntries(flow.Rule, *Scope) []E
	ScopeEntries(*Scope) []E
	// Insert and Delete change nothing if they fail.
	Insert(E) error
	Delete(E) error
}

// Steering keeps a table in step with a device's rules. A rule needs several
// entries and rules can share one, so it counts each entry's users. An entry
// that is still needed is never touched, and so its traffic has no gap.
type Steering[E comparable] struct {
	table SteeringTable[E]
	scope *Scope
	rules map[flow.Rule]int
	users map[E]int
	// stale entries have no user, but the device refused to delete them. They
	// take too much, and the classifier counts that as no_flow.
	stale map[E]bool
}

// NewSteering takes charge of an empty table.
func NewSteering[E comparable](table SteeringTable[E]) *Steering[E] {
	return &Steering[E]{table: table, rules: map[flow.Rule]int{}, users: map[E]int{}, stale: map[E]bool{}}
}

// Scope returns the scope in force, or nil before the first.
func (s *Steering[E]) Scope() *Scope { return s.scope }

// SetScope moves the rules to another scope. If a new entry is refused, the old
// scope stays in force.
func (s *Steering[E]) SetScope(scope *Scope) error {
	if s.scope != nil && s.scope.Equal(scope) {
		return s.release(nil)
	}
	if err := s.acquire(s.allEntries(scope)); err != nil {
		return err
	}
	old := s.allEntries(s.scope)
	kept := *scope
	kept.Addrs = slices.Clone(scope.Addrs)
	s.scope = &kept
	return s.release(old)
}

func (s *Steering[E]) allEntries(scope *Scope) []E {
	if scope == nil {
		return nil
	}
	entries := s.table.ScopeEntries(scope)
	for rule := range s.rules {
		entries = append(entries, s.table.RuleEntries(rule, scope)...)
	}
	return entries
}

// Add takes the traffic of all the rules, or of none. A rule that is added twice
// must be removed twice.
func (s *Steering[E]) Add(rules []flow.Rule) error {
	if s.scope == nil {
		return errors.New("rules were added to a device before its scope was set")
	}
	_ = s.retryStale() // an earlier call has returned this error, and it is no reason to refuse new rules
	var entries []E
	for _, rule := range rules {
		s.rules[rule]++
		if s.rules[rule] == 1 {
			entries = append(entries, s.table.RuleEntries(rule, s.scope)...)
		}
	}
	err := s.acquire(entries)
	if err != nil {
		for _, rule := range rules {
			decrement(s.rules, rule)
		}
	}
	return err
}

// Remove forgets the rules, even if it returns an error. Later calls try again
// to delete the entries that the device kept.
func (s *Steering[E]) Remove(rules []flow.Rule) error {
	var entries []E
	for _, rule := range rules {
		if decrement(s.rules, rule) {
			entries = append(entries, s.table.RuleEntries(rule, s.scope)...)
		}
	}
	return s.release(entries)
}

// decrement reports whether a count has just reached zero.
func decrement[K comparable](counts map[K]int, key K) bool {
	n := counts[key]
	if n > 1 {
		counts[key]--
	} else {
		delete(counts, key)
	}
	return n == 1
}

func (s *Steering[E]) acquire(entries []E) error {
	for i, entry := range entries {
		if s.users[entry] == 0 && !s.stale[entry] {
			if err := s.table.Insert(entry); err != nil {
				return errors.Join(err, s.release(entries[:i]))
			}
		}
		delete(s.stale, entry)
		s.users[entry]++
	}
	return nil
}

// release goes on after a refusal, and returns the first.
func (s *Steering[E]) release(entries []E) error {
	first := s.retryStale()
	for _, entry := range entries {
		if !decrement(s.users, entry) {
			continue
		}
		if err := s.table.Delete(entry); err != nil {
			s.stale[entry] = true
			if first == nil {
				first = err
			}
		}
	}
	if first != nil {
		return fmt.Errorf("the device keeps %d entries that no rule needs: %w", len(s.stale), first)
	}
	return nil
}

// retryStale stops at a refusal, so that a dead device costs one more command a
// call. The map's random order gives every entry its turn.
func (s *Steering[E]) retryStale() error {
	for entry := range s.stale {
		if err := s.table.Delete(entry); err != nil {
			return err
		}
		delete(s.stale, entry)
	}
	return nil
}
