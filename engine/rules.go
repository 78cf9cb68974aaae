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
	// fallbacks take what the live rules do not: the packets of rules that are
	// being added, and of removed ones that still wait in the queues.
	fallbacks []*tableSet
	published []atomic.Pointer[classify.Table]
}

func (r *ruleTables) init(names []string) {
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
		var entries []classify.Entry
		for _, f := range flows {
			if appliesTo(f.rule, name) {
				entries = append(entries, f.entry())
			}
		}
		tables = append(tables, classify.New(entries))
	}
	return tables
}

// edited returns the live tables as they would be after a change. It refuses
// rules that would overlap.
func (r *ruleTables) edited(add, remove []*Flow, nameOf func(id uint16) string) (tables tableSet, err error) {
	for i, name := range r.names {
		editor := r.live[i].Edit()
		for _, f := range remove {
			if appliesTo(f.rule, name) {
				editor.Remove(f.entry())
			}
		}
		for _, f := range add {
			if !appliesTo(f.rule, name) {
				continue
			}
			if other, found := editor.Overlapping(f.rule); found {
				return nil, &overlapError{f.rule, other.Rule, nameOf(other.Flow)}
			}
			editor.Add(f.entry())
		}
		tables = append(tables, editor.Table())
	}
	return tables, nil
}

// An overlapError matches ErrConfig.
type overlapError struct {
	rule, other flow.Rule
	otherFlow   string
}

func (e *overlapError) Error() string {
	return fmt.Sprintf("%v: %v overlaps %v of flow %q; a packet can belong to only one flow, so narrow one of the rules", ErrConfig, e.rule, e.other, e.otherFlow)
}

func (*overlapError) Unwrap() error { return ErrConfig }
