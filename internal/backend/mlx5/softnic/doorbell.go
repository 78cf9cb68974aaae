package softnic

import (
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

const (
	attrUARHandle, attrUARType                = 0x1000, 0x1001
	attrUAROffset, attrUARLength, attrUARPage = 0x1002, 0x1003, 0x1004

	armRegister  = 0x20
	sendRegister = 0x800
)

// A uar is a page of doorbell registers. It is plain memory, so the card looks
// for stores in it, and of two to one register it may see only the later.
type uar struct {
	object
	number    uint32
	offset    int64
	registers uintptr // 0 while it is not mapped
	cqs       []*completionQueue
}

func (ctx *context) allocUAR(attrs map[uint16]attribute) error {
	return ctx.call(AllocUAR, false, func() error {
		const nonCached, firstPage = 1, 9 << 16
		if kind := attrs[attrUARType].data(); kind != nonCached {
			return refuse(unix.EOPNOTSUPP, "UAR type %d", kind)
		}
		u := &uar{number: ctx.card.nextNumber() & 0xffff}
		u.offset = int64(firstPage+u.number) * int64(pageSize)
		ctx.uars = append(ctx.uars, u)
		u.onDestroy(func() { ctx.uars = without(ctx.uars, u) })
		native.PutUint64(attrs[attrUARHandle][8:], uint64(ctx.add(u, "UAR")))
		attrs[attrUAROffset].write(native.AppendUint64(nil, uint64(u.offset)))
		attrs[attrUARLength].write(native.AppendUint32(nil, uint32(pageSize)))
		attrs[attrUARPage].write(native.AppendUint32(nil, u.number))
		return nil
	})
}

func (ctx *context) destroyUAR(attrs map[uint16]attribute) error {
	return ctx.call(DestroyUAR, true, func() error { return ctx.destroy(uint32(attrs[attrUARHandle].data()), "UAR") })
}

func (ctx *context) uarNumbered(number uint32) (*uar, error) {
	i := slices.IndexFunc(ctx.uars, func(u *uar) bool { return u.number == number })
	if i < 0 {
		return nil, refuse(unix.EINVAL, "UAR page %d is not this context's", number)
	}
	return ctx.uars[i], nil
}

// take empties a register, and returns the two big-endian words stored in it.
func (u *uar) take(register uintptr) (first, second uint32, rung bool) {
	if u.registers == 0 {
		return 0, 0, false
	}
	p := mem.At[uint64](u.registers + register)
	if atomic.LoadUint64(p) == 0 {
		return 0, 0, false
	}
	v := bits.ReverseBytes64(atomic.SwapUint64(p, 0))
	return uint32(v >> 32), uint32(v), true
}

func (c *Card) readArm(u *uar) {
	request, number, rung := u.take(armRegister)
	if !rung {
		return
	}
	for _, cq := range u.cqs {
		if cq.number == number {
			cq.arm(request)
			return
		}
	}
	c.fault("an arm doorbell names completion queue %#x, which is not on its page", number)
}

func (c *Card) readSendBell(u *uar) {
	first, second, rung := u.take(sendRegister)
	if !rung {
		return
	}
	c.stats.Doorbells++
	named := false
	for _, q := range c.sendQueues {
		if q.uar != u {
			continue
		}
		q.readRecord() // of all, in case this doorbell replaced another queue's
		if q.number == second>>8 {
			named = true
			q.checkBell(first, second)
		}
	}
	if !named {
		c.fault("a doorbell names send queue %#x, which is not on its page", second>>8)
	}
}

func (ctx *context) readDoorbells() {
	for _, u := range ctx.uars {
		ctx.card.readArm(u)
		ctx.card.readSendBell(u)
	}
}

// watchDoorbells is the card's goroutine. It looks more often after sending,
// and not at all while the device is not open.
func (c *Card) watchDoorbells() {
	const shortest, longest = 20 * time.Microsecond, time.Millisecond
	defer close(c.done)
	var w wire
	timer := time.NewTimer(longest)
	defer timer.Stop()
	for pause := longest; ; pause = min(2*pause, longest) {
		open, sent := c.step(&w)
		if sent {
			pause = shortest
		}
		if timer.Reset(pause); !open {
			timer.Stop()
		}
		select {
		case <-c.stop:
			return
		case <-c.wake:
		case <-timer.C:
		}
	}
}

func (c *Card) step(w *wire) (open, sent bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ctx := range c.contexts {
		ctx.readDoorbells()
		for _, u := range ctx.uars {
			for _, cq := range u.cqs {
				for _, q := range cq.workQueues {
					q.flush()
				}
				if len(c.cfg.BlockSizes) == 0 {
					cq.closeBlock()
				}
			}
		}
	}
	for _, q := range c.sendQueues {
		sent = q.run(w) || sent
	}
	if sent {
		nudge(c.wake) // there may be more at once
	}
	return len(c.contexts) > 0, sent
}
