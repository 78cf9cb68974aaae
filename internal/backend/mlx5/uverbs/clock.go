package uverbs

import (
	"errors"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Clock is the page in which the kernel relates the card's ticks to the time
// of its PTP clock.
type Clock struct {
	mapping []byte

	// These serve FollowHost.
	timerPage  []byte
	readTimer  func() uint64
	toHost     atomic.Int64 // what to add to the card's time
	comparedAt atomic.Int64 // in the card's time
}

// MapClock maps the clock page, which Caps.Clock promises.
func (c *Context) MapClock() (*Clock, error) {
	size := os.Getpagesize()
	b, err := c.kernel.Mmap(c.fd, int64(clockPage*size), size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return nil, &Error{Op: "mapping the clock page", Err: err}
	}
	return &Clock{mapping: b}, nil
}

// UnmapClock undoes MapClock and FollowHost.
func (c *Context) UnmapClock(clock *Clock) error {
	err := c.kernel.Munmap(clock.mapping)
	if clock.timerPage != nil {
		err = errors.Join(err, c.kernel.Munmap(clock.timerPage))
	}
	return err
}

// cardTime converts a reading of the timer, which may be older or newer than
// the page. It returns -1 if the page is blank.
func (c *Clock) cardTime(ticks uint64) int64 {
	p := mem.At[clockInfo](mem.Addr(c.mapping))
	for {
		sign := atomic.LoadUint32(&p.sign)
		nsec, cycles, frac := atomic.LoadUint64(&p.nsec), atomic.LoadUint64(&p.cycles), atomic.LoadUint64(&p.frac)
		mult, shift, mask := uint64(atomic.LoadUint32(&p.mult)), atomic.LoadUint32(&p.shift), atomic.LoadUint64(&p.mask)
		if sign&clockUpdating != 0 || sign != atomic.LoadUint32(&p.sign) {
			continue
		}
		if mult == 0 {
			return -1
		}
		if ahead := (ticks - cycles) & mask; ahead <= mask/2 {
			return int64(nsec + (ahead*mult+frac)>>shift)
		}
		return int64(nsec - ((cycles-ticks)&mask*mult-frac)>>shift)
	}
}
