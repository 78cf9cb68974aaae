package engine

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
)

// A tableSet has a table for each port, with the rules that apply there, and last
// one for packets that sockets bring from any other interface.
type tableSet []*classify.Table

// ruleTables are what the tiles classify by. The engine's changing lock guards all
// but published.
type ruleTables struct {
	names []string // of the ports
	live  tableSet
	// These hold the live rules too: by the packets that they match, and as devices
	// steer them. Union is nil unless rules may overlap.
	owners map[flow.Rule]*Flow
	union  union
	// fallbacks take what the live rules do not: the packets of rules that are
	// being added, and of removed ones that still wait in the queues.
	fallbacks []*tableSet
	published []atomic.Pointer[classify.Table]
}

func (r *ruleTables) init(names []string, overlap Overlap) {
	r.owners = map[flow.Rule]*Flow{}
	if overlap == OverlapSpecific {
		r.union = union{}
	}
	r.names = append(slices.Clone(names), "")
	r.published = make([]atomic.Pointer[classify.Table], len(r.names))
	r.live = r.tablesOf(nil)
	r.publish()
}

func (r *ruleTables) ofPort(port int) *atomic.Pointer[classify.Table] { return &r.published[port] }

func (r *ruleTables) ofOtherLinks() *atomic.Pointer[classify.Table] {
	return &r.published[len(r.names)-1]
}

func (r *ruleTables) publish() {
	for i, table := range r.live {
		for _, fallback := range r.fallbacks {
			table = table.Or((*fallback)[i])
		}
		r.published[i].Store(table)
	}
}

// addFallback takes effect at the next publish. The function that it returns
// removes the fallback, likewise.
func (r *ruleTables) addFallback(tables tableSet) (remove func()) {
	r.fallbacks = append(r.fallbacks, &tables)
	return func() {
		r.fallbacks = slices.DeleteFunc(r.fallbacks, func(other *tableSet) bool { return other == &tables })
	}
}

// tablesOf returns tables that hold only these flows.
func (r *ruleTables) tablesOf(flows []*Flow) (tables tableSet) {
	for _, name := range r.names {
		tables = append(tables, classify.New(slices.Collect(entriesOn(name, flows))))
	}
	return tables
}

// indexOf returns tables that give a rule's index where others give its flow. One
// rule needs none. It reads only names, so it needs no lock.
func (r *ruleTables) indexOf(rules []flow.Rule) (tables tableSet) {
	if len(rules) == 1 {
		return nil
	}
	for _, name := range r.names {
		if len(tables) > 0 && !slices.ContainsFunc(rules, func(r flow.Rule) bool { return r.Interface != "" }) {
			tables = append(tables, tables[0])
			continue
		}
		var entries []classify.Entry
		for i, rule := range rules {
			if appliesTo(rule, name) {
				entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
			}
		}
		tables = append(tables, classify.New(entries))
	}
	return tables
}

// edited returns the live tables as they would be after a change. It refuses rules
// that may not stand together.
func (r *ruleTables) edited(add, remove []*Flow, nameOf func(id uint16) string) (tables tableSet, err error) {
	if err := r.checkRepeats(add, remove); err != nil {
		return nil, err
	}
	for i, name := range r.names {
		editor := r.live[i].Edit()
		for entry := range entriesOn(name, remove) {
			editor.Remove(entry)
		}
		for entry := range entriesOn(name, add) {
			if r.union == nil {
				if other, found := editor.Overlapping(entry.Rule); found {
					return nil, &overlapError{entry.Rule, other.Rule, nameOf(other.Flow)}
				}
			}
			editor.Add(entry)
			if err := editor.Err(); err != nil {
				return nil, invalid("%v", err)
			}
		}
		tables = append(tables, editor.Table())
	}
	return tables, nil
}

// matchOf returns what is equal for rules that match the same packets.
func matchOf(r flow.Rule) flow.Rule {
	r.Tile, r.HasTile = 0, false
	return canonical(r)
}

// checkRepeats refuses a rule that could never get a packet, and too many rules.
func (r *ruleTables) checkRepeats(add, remove []*Flow) error {
	changed := map[flow.Rule]*Flow{}
	total := len(r.owners)
	for _, rule := range rulesOf(remove) {
		changed[matchOf(rule)] = nil
		total--
	}
	for _, f := range add {
		for _, rule := range f.rules {
			owner, isChanged := changed[matchOf(rule)]
			if !isChanged {
				owner = r.owners[matchOf(rule)]
			}
			if owner != nil {
				return &overlapError{rule, rule, owner.name}
			}
			changed[matchOf(rule)] = f
		}
		if total += len(f.rules); total > maxRules {
			return invalid("an engine has at most %d rules; use ranges or prefixes", maxRules)
		}
	}
	return nil
}

// commit makes the result of edited live, at the next publish.
func (r *ruleTables) commit(tables tableSet, add, remove []*Flow) {
	r.live = tables
	for _, rule := range rulesOf(remove) {
		delete(r.owners, matchOf(rule))
	}
	for _, f := range add {
		for _, rule := range f.rules {
			r.owners[matchOf(rule)] = f
		}
	}
}

// An overlapError matches ErrConfig.
type overlapError struct {
	rule, other flow.Rule
	otherFlow   string
}

func (e *overlapError) Error() string {
	fix := `narrow one of the rules, or set overlap = "specific" to give it to the more specific`
	if e.rule == e.other {
		fix = "remove one of the rules"
	}
	return fmt.Sprintf("%v: %v overlaps %v of flow %q; a packet can belong to only one flow, so %s", ErrConfig, e.rule, e.other, e.otherFlow, fix)
}

func (*overlapError) Unwrap() error { return ErrConfig }
