package backend_test

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
)

var errRefused = errors.New("refused")

// A strictTable refuses commands at random, and fails the test if an entry is
// inserted twice or deleted while it must stay.
type strictTable struct {
	t        *testing.T
	random   *rand.Rand
	failing  bool
	entries  map[int]bool
	mustStay map[int]bool
}

// RuleEntries has neighbouring ports share an entry, and neighbouring scopes most.
func (*strictTable) RuleEntries(r flow.Rule, s *backend.Scope) []int {
	first := int(r.Port + s.VLAN)
	return []int{first, first + 1, first}
}

func (*strictTable) ScopeEntries(s *backend.Scope) []int { return []int{-1 - int(s.VLAN)} }

func (s *strictTable) refuses() bool { return s.failing && s.random.IntN(5) == 0 }

func (s *strictTable) Insert(e int) error {
	if s.entries[e] {
		s.t.Fatalf("%d was inserted twice", e)
	}
	if s.refuses() {
		return errRefused
	}
	s.entries[e] = true
	return nil
}

func (s *strictTable) Delete(e int) error {
	if !s.entries[e] || s.mustStay[e] {
		s.t.Fatalf("%d was deleted; present: %v", e, s.entries[e])
	}
	if s.refuses() {
		return errRefused
	}
	delete(s.entries, e)
	return nil
}

func (s *strictTable) needed(rules []flow.Rule, scope *backend.Scope) map[int]bool {
	entries := map[int]bool{s.ScopeEntries(scope)[0]: true}
	for _, r := range rules {
		for _, e := range s.RuleEntries(r, scope) {
			entries[e] = true
		}
	}
	return entries
}

func TestSteeringUnderRandomChangesAndRefusals(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	table := &strictTable{t: t, random: random, entries: map[int]bool{}}
	s := backend.NewSteering(table)
	if s.Add([]flow.Rule{{Port: 1}}) == nil {
		t.Fatal("rules were accepted with no scope")
	}
	testutil.Check(t, s.SetScope(&backend.Scope{}))
	var rules []flow.Rule
	for range 5000 {
		table.failing = true
		table.mustStay = table.needed(rules, s.Scope())
		var err error
		switch random.IntN(3) {
		case 0:
			added := []flow.Rule{{Port: uint16(random.IntN(20))}, {Port: uint16(random.IntN(20))}}
			if err = s.Add(added); err == nil {
				rules = append(rules, added...)
			}
		case 1:
			n := random.IntN(len(rules) + 1)
			table.mustStay = table.needed(rules[n:], s.Scope())
			err = s.Remove(rules[:n])
			rules = slices.Clone(rules[n:])
		default:
			scope := &backend.Scope{VLAN: uint16(random.IntN(3))}
			next := table.needed(rules, scope)
			maps.DeleteFunc(table.mustStay, func(e int, _ bool) bool { return !next[e] })
			if err = s.SetScope(scope); err == nil && !s.Scope().Equal(scope) {
				t.Fatal("the scope was not set")
			}
		}
		if err != nil && !errors.Is(err, errRefused) {
			t.Fatal(err)
		}
		table.mustStay = table.needed(rules, s.Scope())
		for e := range table.mustStay {
			if !table.entries[e] {
				t.Fatalf("%d is missing", e)
			}
		}
		if random.IntN(4) == 0 {
			table.failing = false
			testutil.Check(t, s.Remove(nil))
			if !maps.Equal(table.entries, table.mustStay) {
				t.Fatalf("the table has %v, want %v", table.entries, table.mustStay)
			}
		}
	}
}
