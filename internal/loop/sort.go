package loop

import (
	"math/bits"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/packet"
)

// mostFlowsToSort: past this, sorting saves too few calls to repay its cost.
const mostFlowsToSort = backend.BurstSize / 4

// A sorter gathers a burst's packets by flow, so that each handler is called once.
type sorter struct {
	sorted [backend.BurstSize]packet.Desc
	places [classify.MaxFlows]uint8 // all 0 between bursts
}

// byFlow sorts by counting, which keeps the order within each flow. It leaves a
// burst of many flows as it is.
func (s *sorter) byFlow(descs []packet.Desc) []packet.Desc {
	var seen uint64 // an estimate, which counts flows 64 apart as one
	for i := range descs {
		seen |= 1 << (descs[i].Flow % 64)
	}
	if n := bits.OnesCount64(seen); n > mostFlowsToSort || n == len(descs) {
		return descs
	}
	var flows [backend.BurstSize]uint16
	n := 0
	for i := range descs {
		id := descs[i].Flow % classify.MaxFlows
		if flows[n] = id; s.places[id] == 0 {
			n++
		}
		s.places[id]++
	}
	var next uint8
	for _, id := range flows[:n] {
		next, s.places[id] = next+s.places[id], next
	}
	for i := range descs {
		place := &s.places[descs[i].Flow%classify.MaxFlows]
		s.sorted[*place] = descs[i]
		*place++
	}
	for _, id := range flows[:n] {
		s.places[id] = 0
	}
	return s.sorted[:len(descs)]
}
