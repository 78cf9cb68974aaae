package xsk

import (
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// kernelBatch is the most frames that one call sends in copy mode (TX_BATCH_SIZE),
// unless the kernel has the option XDP_MAX_TX_SKB_BUDGET and grants largerBatch.
const kernelBatch, largerBatch = 32, 128

// A tx implements [sendring.Transmitter]. Its two rings are as long as the
// SendRing and share its indexes, so neither can be full before that is.
type tx struct {
	descs     ring[unix.XDPDesc]
	completed ring[uint64]
	ring      *sendring.Ring

	fd                 int
	base               uintptr
	zeroCopy, busyPoll bool
	dropped            uint32 // frames that the kernel refused, and Reap has yet to count
	orphaned           bool
}

// Flush implements [sendring.Transmitter].
func (q *tx) Flush() {
	r := q.ring
	if r.Flushed == r.Posted {
		return
	}
	for n := r.Flushed; n != r.Posted; n++ {
		o := r.Frames[r.Slot(n)]
		*q.descs.at(n) = unix.XDPDesc{Addr: uint64(r.Addr(n)-q.base) + uint64(o.Offset), Len: o.Len}
	}
	r.Flushed = r.Posted
	atomic.StoreUint32(q.descs.producer, r.Flushed) // a full barrier, before the flag is read
	q.wake()
}

// Pack moves the frames of a ring that has not been used close together, where
// they take less of the caches and the TLB. None may then be longer than longest.
// The stride stays a power of two, so that no frame crosses a chunk.
func (q *tx) Pack(longest int) {
	const cacheLine = 64
	if r, stride := q.ring, 1<<bits.Len(uint(max(longest, cacheLine)-1)); stride < r.Room {
		r.Lay(r.Base, uintptr(stride))
		r.Room = stride
	}
}

func (q *tx) waiting() uint32 { return q.ring.Flushed - atomic.LoadUint32(q.descs.consumer) }

func (q *tx) wake() {
	if !q.zeroCopy {
		q.copyOut()
	} else if q.busyPoll || q.descs.needsWakeup() {
		q.orphaned = kick(unix.SYS_SENDTO, q.fd) == unix.ENXIO
	}
}

// copyOut has the kernel send until nothing waits or the device is full. EAGAIN
// means either that or the end of a batch, and the consumer's index cannot tell
// which, as many kernels publish it only when they have emptied the ring. So it
// allows as many calls as there are batches.
func (q *tx) copyOut() {
	for calls := q.waiting()/kernelBatch + 1; calls > 0 && q.waiting() > 0; {
		switch errno := kick(unix.SYS_SENDTO, q.fd); errno {
		case unix.EBUSY: // one frame was dropped, and is completed like the rest
			q.markRefused()
		case unix.EAGAIN:
			calls--
		default:
			q.orphaned = errno == unix.ENXIO
			return
		}
	}
}

// markRefused notes that the kernel has dropped the last frame that it took. Either
// index may lag, so the later is believed; a frame beside it may then get the blame.
func (q *tx) markRefused() {
	r, end := q.ring, atomic.LoadUint32(q.completed.producer)
	if consumed := atomic.LoadUint32(q.descs.consumer); int32(consumed-end) > 0 {
		end = consumed
	}
	inFlight := r.Flushed - r.Done
	for i := range inFlight {
		if o := &r.Frames[r.Slot(r.Done+(max(end-r.Done, 1)-1+i)%inFlight)]; !o.Refused {
			o.Refused = true
			q.dropped++
			return
		}
	}
}

// Reap implements [sendring.Transmitter].
func (q *tx) Reap() {
	r := q.ring
	if r.Done == r.Flushed {
		return
	}
	q.wake()
	if done := atomic.LoadUint32(q.completed.producer); int32(done-r.Done) > 0 {
		for n := r.Done; q.dropped > 0 && n != done; n++ {
			if r.Frames[r.Slot(n)].Refused {
				q.dropped--
				r.Complete(n)
				r.Fail(n + 1)
			}
		}
		r.Complete(done)
		mmio.Publish(q.completed.consumer, done)
	}
	if q.orphaned { // nothing will complete the rest
		r.Fail(r.Flushed)
	}
}
