package uverbs

import (
	"errors"
	"math"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// compareEvery bounds how far the clocks part: 10 µs, at 100 parts in a million.
const compareEvery = int64(100 * time.Millisecond)

// The correction is only as exact as the quickest reading, and any one may be interrupted.
const firstReadings = 16

// FollowHost makes UnixNano give the host's wall-clock time. The card's own clock
// is set when its driver loads and then drifts, and under ptp4l it keeps TAI.
func (c *Context) FollowHost(clock *Clock) error {
	if c.timerAt < 0 {
		return errors.New("the kernel does not show the card's timer to programs, as it cannot with pages over 4 KiB")
	}
	size := os.Getpagesize()
	page, err := c.kernel.Mmap(c.fd, int64(timerPage*size), size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return &Error{Op: "mapping the card's timer", Err: err}
	}
	clock.timerPage = page
	clock.readTimer = func() uint64 { return c.kernel.ReadTimer(mem.Addr(page[c.timerAt:])) }
	for range firstReadings {
		clock.compare()
	}
	return nil
}

// Offset returns how far the card's clock is ahead of the host's. It needs FollowHost.
func (c *Clock) Offset() time.Duration {
	c.compare()
	return -time.Duration(c.toHost.Load())
}

// compare reads the card's timer between two readings of the host's clock. It
// moves the correction only as far as they demand, so a slow reading does no harm.
func (c *Clock) compare() {
	before := time.Now().UnixNano()
	ticks := c.readTimer()
	after := time.Now().UnixNano()
	card := c.cardTime(ticks)
	if card < 0 || ticks == 0 || ticks == math.MaxUint64 { // the card is gone
		return
	}
	c.toHost.Store(min(max(c.toHost.Load(), before-card), after-card))
}

// UnixNano converts a completion's timestamp. It returns -1 if the page is blank.
// While it follows the host, it reads the card's timer ten times a second.
func (c *Clock) UnixNano(ticks uint64) int64 {
	card := c.cardTime(ticks)
	if c.readTimer == nil || card < 0 {
		return card
	}
	if since := card - c.comparedAt.Load(); since > compareEvery || since < -compareEvery {
		c.comparedAt.Store(card)
		c.compare()
	}
	return card + c.toHost.Load()
}
