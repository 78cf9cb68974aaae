package engine

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// An account holds the counts of a flow's name. A flow that replaces another
// takes over its account.
type account struct {
	name         string
	current      *Flow   // nil once the name is out of use
	active       []*Flow // current, and those whose last batches may yet come
	retired      loop.FlowCounters
	retiredDrops drop.FlowCounts
	listed       *list.Element
}

// A flowSet is an engine's flows, by name, by number and by age. Flows enter and
// leave it under the engine's changing lock too.
type flowSet struct {
	mu       sync.Mutex
	byName   map[string]*account
	accounts list.List // of those in use, oldest first
	names    []string  // by number
	freeIDs  []uint16
}

// checkNames refuses a change after which two flows would have one name.
func (s *flowSet) checkNames(add, remove []*Flow) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	taken := make(map[string]bool, len(add)+len(remove))
	for _, f := range remove {
		taken[f.name] = false
	}
	for _, f := range add {
		if is, known := taken[f.name]; is || !known && s.byName[f.name] != nil {
			return invalid("two flows are named %q; rename one", f.name)
		}
		taken[f.name] = true
	}
	return nil
}

// number gives each flow a free number, or none of them.
func (s *flowSet) number(flows []*Flow) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.names)-len(s.freeIDs)+len(flows) > classify.MaxFlows {
		return invalid("an engine has at most %d flows, with those that are still being removed", classify.MaxFlows)
	}
	for _, f := range flows {
		if last := len(s.freeIDs) - 1; last >= 0 {
			f.id, s.freeIDs = s.freeIDs[last], s.freeIDs[:last]
			s.names[f.id] = f.name
		} else {
			f.id = uint16(len(s.names))
			s.names = append(s.names, f.name)
		}
	}
	return nil
}

// free takes back the numbers of flows. No tile may hold a packet that bears one.
func (s *flowSet) free(flows []*Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range flows {
		s.freeIDs = append(s.freeIDs, f.id)
	}
}

func (s *flowSet) nameOf(id uint16) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.names[id]
}

// apply lists the flows that a change adds, in place of those that it removes.
func (s *flowSet) apply(add, remove []*Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byName == nil {
		s.byName = map[string]*account{}
	}
	for _, f := range add {
		a := s.byName[f.name]
		if a == nil {
			a = &account{name: f.name}
			a.listed = s.accounts.PushBack(a)
			s.byName[f.name] = a
		}
		a.current = f
		a.active = append(a.active, f)
		f.account = a
		s.names[f.id] = f.name
	}
	for _, f := range remove {
		if a := f.account; a.current == f {
			a.current = nil
			s.accounts.Remove(a.listed)
			delete(s.byName, a.name)
		}
	}
}

// retire moves the final counts of flows into their accounts.
func (s *flowSet) retire(flows []*Flow, tiles []*loop.Tile) {
	counts := make([]loop.FlowCounters, len(flows))
	for id, t := range tiles {
		t.Snapshot(sinksOf(flows, id), counts)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, f := range flows {
		if a := f.account; a != nil {
			a.retired.Packets += counts[i].Packets
			a.retired.Bytes += counts[i].Bytes
			f.addDrops(&a.retiredDrops)
			a.active = slices.DeleteFunc(a.active, func(other *Flow) bool { return other == f })
		}
	}
}

// oldest returns the first n of the flows in force.
func (s *flowSet) oldest(n int) (flows []*Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for l := s.accounts.Front(); l != nil && len(flows) < n; l = l.Next() {
		flows = append(flows, l.Value.(*account).current)
	}
	return flows
}

// A flowReading gathers the counts of some accounts, tile by tile.
type flowReading struct {
	stats  []FlowStats
	drops  map[string]map[string]uint64 // of those that have any
	active []*Flow
	owner  []int               // of each active flow, in stats
	counts []loop.FlowCounters // by active flow
}

// include adds an account. The caller holds the set's lock.
func (r *flowReading) include(a *account) {
	drops := a.retiredDrops
	for _, f := range a.active {
		f.addDrops(&drops)
		r.active = append(r.active, f)
		r.owner = append(r.owner, len(r.stats))
		r.counts = append(r.counts, loop.FlowCounters{})
	}
	r.stats = append(r.stats, FlowStats{a.name, a.retired.Packets, a.retired.Bytes})
	if drops == (drop.FlowCounts{}) {
		return
	}
	if r.drops == nil {
		r.drops = map[string]map[string]uint64{}
	}
	r.drops[a.name] = drops.Named()
}

func (f *Flow) addDrops(total *drop.FlowCounts) {
	for _, s := range f.sinks {
		s.AddDrops(total)
	}
}

// addTile also returns the tile's own counters as of the same moment.
func (r *flowReading) addTile(id int, t *loop.Tile) (c loop.Counters, longestGap time.Duration) {
	return t.Snapshot(sinksOf(r.active, id), r.counts)
}

func (r *flowReading) result() []FlowStats {
	for i, c := range r.counts {
		r.stats[r.owner[i]].Delivered += c.Packets
		r.stats[r.owner[i]].Bytes += c.Bytes
	}
	return r.stats
}

// read starts a reading of the flows in force.
func (s *flowSet) read() (r flowReading) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for l := s.accounts.Front(); l != nil; l = l.Next() {
		r.include(l.Value.(*account))
	}
	return r
}

func (s *flowSet) statsOf(a *account, tiles []*loop.Tile) FlowStats {
	var r flowReading
	s.mu.Lock()
	r.include(a)
	s.mu.Unlock()
	for id, t := range tiles {
		r.addTile(id, t)
	}
	return r.result()[0]
}
