package udp

import (
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestAPoolIsEvenAndMovesOnlyALostMembersSources(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var seeds []uint64
		for _, n := range rapid.SliceOfNDistinct(rapid.Byte(), 2, 8, rapid.ID).Draw(t, "members") {
			seeds = append(seeds, seedOf(fmt.Sprintf("198.18.0.%d:2055", n)))
		}
		rest, counts := rapid.Permutation(seeds[1:]).Draw(t, "rest"), make([]int, len(seeds))
		for i := range 1000 * len(seeds) {
			src := keyOf(netip.AddrFrom4([4]byte{198, 19, byte(i >> 8), byte(i)}).As16())
			m := owner(seeds, src)
			if counts[m]++; m != 0 && rest[owner(rest, src)] != seeds[m] {
				t.Fatalf("%v moved", src)
			}
		}
		if slices.Min(counts) < 750 || slices.Max(counts) > 1250 {
			t.Fatalf("the shares are %v", counts)
		}
	})
}

// TestMain seeds the property tests; -rapid.seed chooses another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // rapid has registered it
	m.Run()
}
