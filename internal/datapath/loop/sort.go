package loop

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const (
	// mostFlowsToSort: past this, sorting saves too few calls to repay its cost.
	mostFlowsToSort = backend.BurstSize / 4
	// burstsToRest spreads the cost of finding that out.
	burstsToRest = 15
)

// A tally is where a flow's next packet goes in sorted and, above that, its bytes
// so far. In one word they cost one load and one store a packet.
type tally uint32

const (
	placeBits = 10
	places    = 1 << placeBits

	// These compile only while both parts fit.
	_ uint  = places - mostFlowsToSort*backend.BurstSize
	_ tally = backend.BurstSize * 0xffff << placeBits
)

// A group is the packets of one flow.
type group struct {
	flow, first, end uint16
	bytes            uint32
}

// A sorter gathers a burst's packets by flow, so that each handler is called once.
type sorter struct {
	sorted  [places]packet.Desc // with room for each flow to have all that are left
	groups  [mostFlowsToSort]group
	tallies [classify.MaxFlows]tally // all 0 between bursts
	resting int
}

// byFlow takes one pass, which keeps the order within each flow. It gives up, with
// nil, on a burst of many flows, and does not try the next few.
func (s *sorter) byFlow(descs []packet.Desc) []group {
	if s.resting > 0 {
		s.resting--
		return nil
	}
	n, free, i := 0, 0, 0
	for ; i < len(descs); i++ {
		d := &descs[i]
		id := d.Flow % classify.MaxFlows
		t := s.tallies[id]
		if t == 0 {
			if n == mostFlowsToSort {
				break
			}
			s.groups[n].flow, s.groups[n].first = id, uint16(free)
			t, n, free = tally(free), n+1, free+len(descs)-i
		}
		s.tallies[id] = t + 1 + tally(d.PayloadLen)<<placeBits
		s.sorted[t%places] = *d
	}
	groups := s.groups[:n]
	for j := range groups {
		g := &groups[j]
		t := &s.tallies[g.flow%classify.MaxFlows]
		g.end, g.bytes, *t = uint16(*t%places), uint32(*t>>placeBits), 0
	}
	if i < len(descs) {
		s.resting = burstsToRest
		return nil
	}
	return groups
}

func (s *sorter) packetsOf(g group) []packet.Desc { return s.sorted[g.first:g.end:g.end] }
