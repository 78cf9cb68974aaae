package shape

import (
	"sync/atomic"
	"time"
)

// A bucket is a token bucket that tiles share with no lock. It starts full.
type bucket struct {
	perSecond float64
	burst     int64 // a tenth of a second's tokens
	lease     int   // a millisecond's

	// spent counts the tokens that were ever taken, or overflowed the bucket.
	spent atomic.Int64

	// These serve takeAt.
	lastTime atomic.Int64 // in Unix nanoseconds
	elapsed  atomic.Int64
}

func newBucket(rate int) *bucket {
	return &bucket{perSecond: float64(rate), burst: int64(rate+9) / 10, lease: rate / 1000}
}

// take returns up to so many tokens. An empty bucket is only read.
func (k *bucket) take(elapsed time.Duration, wanted int) int {
	earned := int64(elapsed.Seconds() * k.perSecond)
	for {
		before := k.spent.Load()
		spent := max(before, earned)
		n := min(int64(wanted), earned+k.burst-spent)
		if n <= 0 {
			return 0
		}
		if k.spent.CompareAndSwap(before, spent+n) {
			return int(n)
		}
	}
}

// takeAt takes one token by a capture's clock, which may jump either way. A
// second fills the bucket, so a longer step counts as one.
func (k *bucket) takeAt(now time.Time) bool {
	step := now.UnixNano() - k.lastTime.Swap(now.UnixNano())
	elapsed := k.elapsed.Add(min(max(step, 0), int64(time.Second)))
	return k.take(time.Duration(elapsed), 1) == 1
}
