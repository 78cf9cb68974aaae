package engine

import (
	"maps"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// maxMatchedFlows bounds the commands that one reading sends to a card.
const maxMatchedFlows = 256

// readMatched returns what the card has matched for each flow, where it can tell.
func (d *device) readMatched() map[string]uint64 {
	flows := d.engine.flows.oldest(maxMatchedFlows)
	matched := map[string]uint64{}
	for _, f := range flows {
		if n, ok := d.matched(f.rules); ok {
			matched[f.name] = n
		}
	}
	return matched
}

func (d *device) matched(rules []flow.Rule) (packets uint64, ok bool) {
	if !slices.ContainsFunc(rules, func(r flow.Rule) bool { return appliesTo(r, d.name) }) {
		return 0, true
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.bypass == nil {
		return 0, false
	}
	counter, ok := d.bypass.Device.(backend.MatchCounter)
	if !ok {
		return 0, false
	}
	rules = d.applicable(rules)
	if d.engine.cfg.Overlap == OverlapSpecific {
		for i := range rules {
			rules[i] = canonical(rules[i]) // as the union gave them to the device
		}
	}
	return counter.Matched(rules)
}

// sumMatched adds up the devices' counts for the flows that all of them can tell of.
func sumMatched(byDevice []map[string]uint64) map[string]uint64 {
	if len(byDevice) == 0 {
		return nil
	}
	total := maps.Clone(byDevice[0])
	for _, matched := range byDevice[1:] {
		for name := range total {
			if n, ok := matched[name]; ok {
				total[name] += n
			} else {
				delete(total, name)
			}
		}
	}
	return total
}
