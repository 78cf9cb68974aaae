package gen

import (
	"math"
	"math/bits"
	"time"
)

// maxArrears bounds the burst with which a tile makes up for a pause. The rest
// of a longer pause is written off.
const maxArrears = 250 * time.Millisecond

// A share is one tile's part of a run. The run's nth packet belongs to flow
// n mod flows, and flow f to tile f mod tiles.
type share struct{ tile, tiles, flows uint64 }

// of returns how many of the run's first n packets are the tile's.
func (s share) of(n uint64) uint64 { return n/s.flows*s.within(s.flows) + s.within(n%s.flows) }

func (s share) within(flows uint64) uint64 { return (flows + s.tiles - 1 - s.tile) / s.tiles }

// place returns the number in the run of the tile's nth packet.
func (s share) place(n uint64) uint64 {
	own := s.within(s.flows)
	return n/own*s.flows + n%own*s.tiles + s.tile
}

// A pacer holds that the run's nth packet is due at n/rate seconds. Each time
// is worked out from the start, in integers, so no error adds up.
type pacer struct {
	share
	rate  uint64 // 0 is as fast as possible
	start time.Duration
}

// due returns how many packets a tile that has made some should make now or, if
// none, how long until it should.
func (p *pacer) due(now time.Duration, made uint64) (packets uint64, wait time.Duration) {
	if p.rate == 0 {
		return math.MaxUint64, 0
	}
	late := now - p.start - timeOf(p.place(made), p.rate)
	if late < 0 {
		return 0, -late
	}
	p.start += max(late-maxArrears, 0)
	return p.of(packetsBy(now-p.start, p.rate)) - made, 0
}

// timeOf returns when the nth packet is due, rounded up.
func timeOf(n, rate uint64) time.Duration {
	return time.Duration(n/rate*uint64(time.Second) + (n%rate*uint64(time.Second)+rate-1)/rate)
}

// packetsBy returns how many packets are due at or before a time. The rate is at
// most one a nanosecond, so the quotient fits.
func packetsBy(elapsed time.Duration, rate uint64) uint64 {
	hi, lo := bits.Mul64(uint64(elapsed), rate)
	n, _ := bits.Div64(hi, lo, uint64(time.Second))
	return n + 1
}
