package xsk

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A stamp is what the XDP program writes just before a frame. Nothing else says
// whether it did, and a buffer that has been used for sending can hold any bytes there.
type stamp struct {
	tai   uint64 // nanoseconds
	check uint64 // tai XOR the key
}

const stampSize = 16

// ExpectStamps has Poll read the stamps made with a key, which must not be 0. Call it
// before the program makes any, so that none stays in a buffer. Any goroutine may.
func (q *RX) ExpectStamps(key uint64) { q.stampKey.Store(key) }

// takeStamp returns the time before the next buffer's frame, or 0 if there is none.
// It erases the stamp, which a later frame in that buffer would otherwise inherit.
func (q *RX) takeStamp(key uint64) uint64 {
	s := mem.At[stamp](q.base + uintptr(q.rx.at(q.consumed+q.taken).Addr) - stampSize)
	found := *s
	*s = stamp{}
	if found.tai^found.check != key {
		return 0
	}
	return found.tai
}

// UnixNano implements [backend.Queue]. Stamps are 0 until ExpectStamps.
func (q *RX) UnixNano(tai uint64) int64 {
	if tai == 0 {
		return backend.NoTime
	}
	if second := tai / uint64(time.Second); second != q.taiSecond {
		offset, ok := readTAIOffset()
		if !ok {
			return backend.NoTime
		}
		q.taiSecond = second
		q.taiOffset = offset
	}
	return int64(tai) - int64(q.taiOffset)
}

// readTAIOffset returns the whole seconds by which CLOCK_TAI leads the system's clock.
// A leap second or a time daemon can change them.
func readTAIOffset() (offset time.Duration, ok bool) {
	var tai unix.Timespec
	before := time.Now()
	err := unix.ClockGettime(unix.CLOCK_TAI, &tai)
	offset = time.Duration(tai.Nano() - before.UnixNano()).Round(time.Second)
	// A long pause between the readings would round to the wrong second.
	return offset, err == nil && time.Since(before) < time.Second/4
}
