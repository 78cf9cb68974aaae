package shape

import (
	"flag"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/millrace-io/millrace/internal/app/output/kind"
)

// TestMain seeds the property tests; -rapid.seed chooses another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // rapid has registered it
	m.Run()
}

func TestSamplingIgnoresBatchBoundaries(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(2, 200).Draw(t, "n")
		var state tileState
		seen := 0
		for _, bits := range rapid.SliceOf(rapid.Uint64()).Draw(t, "batches") {
			var want kind.Selection
			for which := kind.Selection(bits); which != 0; which = which.Rest() {
				if seen%n == 0 {
					want |= 1 << which.First()
				}
				seen++
			}
			if got := state.sample(kind.Selection(bits), n); got != want {
				t.Fatalf("kept %b, want %b", got, want)
			}
		}
	})
}

func TestTilesTogetherGetTheRateAndNoMore(t *testing.T) {
	const rate, burst = 5000, 500
	k := newBucket(rate)
	takeAll := func(at time.Duration) int64 {
		var total atomic.Int64
		var tiles sync.WaitGroup
		for range 4 {
			tiles.Go(func() {
				for n := k.take(at, 7); n > 0; n = k.take(at, 7) {
					total.Add(int64(n))
				}
			})
		}
		tiles.Wait()
		return total.Load()
	}
	var total int64
	for at := time.Duration(0); at <= 2*time.Second; at += 10 * time.Millisecond {
		total += takeAll(at)
	}
	if afterRest := takeAll(time.Hour); total != 2*rate+burst || afterRest != burst {
		t.Errorf("%d tokens in two seconds, and %d after a rest", total, afterRest)
	}
}

func TestALimitKeepsABatchsFirstPackets(t *testing.T) {
	o := &Output{bucket: newBucket(30), start: time.Now().Add(time.Hour)}
	o.bucket.spent.Store(-1 << 40) // the bucket is full, whenever the test runs
	if kept := o.limit(new(tileState), 0b1101_0110); kept != 0b1_0110 {
		t.Errorf("kept %b", kept)
	}
}
