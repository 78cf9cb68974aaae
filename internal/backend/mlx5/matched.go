package mlx5

import (
	"errors"
	"fmt"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
)

// maxMatchCounters bounds the time of a reading, as each takes a firmware command.
const maxMatchCounters = 256

// A matchCounter counts for all the card's rules that serve one of the engine's.
// Its methods take nil for a rule that has none.
type matchCounter struct {
	uverbs.FlowCounter
	users int // the card's rules
}

func (c *matchCounter) hold() {
	if c != nil {
		c.users++
	}
}

func (c *matchCounter) release() {
	if c != nil {
		c.users--
	}
}

func (c *matchCounter) onCard() *uverbs.FlowCounter {
	if c == nil {
		return nil
	}
	return &c.FlowCounter
}

// matchCounters gives a counter to each rule that is added while there is room.
type matchCounters struct {
	verbs   *uverbs.Context // nil if the card offers none
	report  func(backend.Event)
	added   map[flow.Rule]int
	byRule  map[flow.Rule]*matchCounter
	retired []*matchCounter // to be freed once no rule of the card's has them
}

func (m *matchCounters) add(rules []flow.Rule) {
	if m.verbs == nil {
		return
	}
	var refusal error
	for _, f := range rules {
		m.added[f]++
		if m.added[f] > 1 || len(m.byRule) == maxMatchCounters || refusal != nil {
			continue
		}
		var counter uverbs.FlowCounter
		counter, refusal = m.verbs.AllocFlowCounter()
		if refusal != nil {
			m.report(backend.Event{Kind: backend.CounterUnreadable, Tile: -1, Err: fmt.Errorf("the card will not count the packets of %v: %w", f, refusal)})
			continue
		}
		m.byRule[f] = &matchCounter{FlowCounter: counter}
	}
}

func (m *matchCounters) remove(rules []flow.Rule) error {
	for _, f := range rules {
		if m.added[f] > 1 {
			m.added[f]--
			continue
		}
		delete(m.added, f)
		if counter := m.byRule[f]; counter != nil {
			m.retired = append(m.retired, counter)
			delete(m.byRule, f)
		}
	}
	var busy []*matchCounter
	var failure error
	for _, counter := range m.retired {
		if counter.users == 0 && failure == nil {
			failure = m.verbs.FreeFlowCounter(counter.FlowCounter)
		}
		if counter.users > 0 || failure != nil {
			busy = append(busy, counter)
		}
	}
	m.retired = busy
	return failure
}

// close comes after the card's rules have gone.
func (m *matchCounters) close() (err error) {
	for _, counter := range m.byRule {
		m.retired = append(m.retired, counter)
	}
	for _, counter := range m.retired {
		err = errors.Join(err, m.verbs.FreeFlowCounter(counter.FlowCounter))
	}
	return err
}

// Matched implements [backend.MatchCounter].
func (d *Device) Matched(rules []flow.Rule) (packets uint64, ok bool) {
	counters := map[*matchCounter]bool{}
	for _, f := range rules {
		counter := d.matches.byRule[f]
		if counter == nil {
			return 0, false
		}
		counters[counter] = true
	}
	for _, f := range rules {
		for _, r := range d.can.lower(f, d.steering.Scope()) {
			for _, sharer := range d.slots[r.slot] {
				if !r.common && !counters[sharer.counter] {
					return 0, false
				}
			}
		}
	}
	for counter := range counters {
		n, err := d.verbs.FlowPackets(counter.FlowCounter)
		d.matchAlarm.Note(err, d.cfg.Report)
		if err != nil {
			return 0, false
		}
		packets += n
	}
	return packets, true
}
