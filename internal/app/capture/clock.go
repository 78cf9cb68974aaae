package capture

import (
	"math"
	"math/bits"
	"time"
)

const (
	microseconds = 6    // the resolution of an interface that states none
	powerOfTwo   = 0x80 // in a resolution: a tick is 2^-n seconds, not 10^-n

	// maxSeconds is the last whole second whose nanoseconds fit a packet's time.
	maxSeconds = math.MaxInt64/1_000_000_000 - 1
)

// A clock is a pcapng interface's if_tsresol and if_tsoffset.
type clock struct {
	resolution byte
	offset     int64 // seconds
}

// time rounds down to a nanosecond. It fails for a time that a packet cannot carry.
func (c clock) time(ticks uint64) (at time.Time, ok bool) {
	split := splitDecimal
	if c.resolution&powerOfTwo != 0 {
		split = splitBinary
	}
	seconds, nanoseconds := split(ticks, c.resolution&^powerOfTwo)
	seconds, carry := bits.Add64(seconds, uint64(c.offset), 0)
	// In two's complement, a sum is in range if it carries just when the offset is negative.
	if (carry == 1) != (c.offset < 0) || seconds > maxSeconds {
		return at, false
	}
	return time.Unix(int64(seconds), int64(nanoseconds)), true
}

func splitDecimal(ticks uint64, exponent byte) (seconds, nanoseconds uint64) {
	for ; exponent > 9; exponent-- {
		ticks /= 10
	}
	perSecond := uint64(math.Pow10(int(exponent)))
	return ticks / perSecond, ticks % perSecond * (1e9 / perSecond)
}

func splitBinary(ticks uint64, exponent byte) (seconds, nanoseconds uint64) {
	seconds = ticks >> exponent
	high, low := bits.Mul64(ticks-seconds<<exponent, 1e9)
	if exponent >= 64 {
		return 0, high >> (exponent - 64)
	}
	return seconds, high<<(64-exponent) | low>>exponent
}
