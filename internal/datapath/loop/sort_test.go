package loop

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestSorterKeepsEachFlowsOrder(t *testing.T) {
	random, s := rand.New(rand.NewPCG(9, 10)), new(sorter)
	for range 2000 {
		flows, step, longest := 1+random.IntN(30), 1+63*random.IntN(2), random.IntN(2) == 0
		descs, want := make([]packet.Desc, 1+random.IntN(64)), map[uint16][]packet.Desc{}
		for i := range descs {
			d := packet.Desc{Flow: uint16(step * random.IntN(flows)), Stamp: uint64(i), PayloadLen: 0xffff}
			if !longest {
				d.PayloadLen = uint16(random.IntN(3))
			}
			descs[i], want[d.Flow] = d, append(want[d.Flow], d)
		}
		groups := s.byFlow(descs)
		if len(want) > mostFlowsToSort {
			for range burstsToRest {
				groups = append(groups, s.byFlow(descs[:1])...)
			}
			clear(want)
		}
		if len(groups) != len(want) {
			t.Fatalf("%d groups, want %d, of %v", len(groups), len(want), descs)
		}
		for _, g := range groups {
			var bytes uint32
			for _, d := range want[g.flow] {
				bytes += uint32(d.PayloadLen)
			}
			if got := s.packetsOf(g); !slices.Equal(got, want[g.flow]) || g.bytes != bytes {
				t.Fatalf("%d bytes in %v, want %d in %v", g.bytes, got, bytes, want[g.flow])
			}
		}
	}
}
