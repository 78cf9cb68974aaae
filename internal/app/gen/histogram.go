package gen

import (
	"math"
	"math/bits"
	"time"
)

// Each power of two has 128 buckets, so a percentile is within 1%.
const bucketBits = 7

// A histogram counts round trips.
type histogram struct {
	count       uint64
	least, most time.Duration
	buckets     [(64 - bucketBits) << bucketBits]uint64
}

func (h *histogram) add(d time.Duration) {
	shift := max(bits.Len64(uint64(d))-bucketBits-1, 0)
	h.buckets[shift<<bucketBits+int(d>>shift)]++
	h.extend(1, d, d)
}

func (h *histogram) extend(count uint64, least, most time.Duration) {
	if h.count == 0 || least < h.least {
		h.least = least
	}
	h.count, h.most = h.count+count, max(h.most, most)
}

func (h *histogram) merge(o *histogram) {
	if o.count == 0 {
		return
	}
	for i, n := range o.buckets {
		h.buckets[i] += n
	}
	h.extend(o.count, o.least, o.most)
}

// quantile returns the top of the bucket that holds it.
func (h *histogram) quantile(q float64) time.Duration {
	rank, i := uint64(math.Ceil(q*float64(h.count))), 0
	for below := h.buckets[0]; below < rank; below += h.buckets[i] {
		i++
	}
	shift := max(i>>bucketBits-1, 0)
	return min(time.Duration(i-shift<<bucketBits+1)<<shift-1, h.most)
}

// RoundTrips are percentiles, in microseconds.
type RoundTrips struct {
	Min  float64 `json:"min"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p99.9"`
	Max  float64 `json:"max"`
}

func (h *histogram) percentiles() RoundTrips {
	us := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	return RoundTrips{us(h.least), us(h.quantile(0.5)), us(h.quantile(0.9)), us(h.quantile(0.99)), us(h.quantile(0.999)), us(h.most)}
}
