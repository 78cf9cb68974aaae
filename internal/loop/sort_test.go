package loop

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/packet"
)

func TestSorterKeepsEachFlowsOrder(t *testing.T) {
	random, s := rand.New(rand.NewPCG(9, 10)), new(sorter)
	byFlow := func(a, b packet.Desc) int { return int(a.Flow) - int(b.Flow) }
	sameFlow := func(a, b packet.Desc) bool { return a.Flow == b.Flow }
	for range 2000 {
		flows, step := 1+random.IntN(80), 1+63*random.IntN(2)
		descs := make([]packet.Desc, 1+random.IntN(64))
		for i := range descs {
			descs[i] = packet.Desc{Flow: uint16(step * random.IntN(flows)), Stamp: uint64(i)}
		}
		got := slices.Clone(s.byFlow(descs))
		runs := len(slices.CompactFunc(slices.Clone(got), sameFlow))
		slices.SortStableFunc(got, byFlow)
		slices.SortStableFunc(descs, byFlow)
		if !slices.Equal(got, descs) || flows <= mostFlowsToSort && runs > flows {
			t.Fatalf("%d runs of %d flows: %v", runs, flows, got)
		}
	}
}
