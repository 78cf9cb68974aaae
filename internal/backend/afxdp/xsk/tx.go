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
		*q.descs.at(n) = unix.XDPDesc{Addr: uint64(r.Addr(n) - q.base), Len: r.Frames[r.Slot(n)].Len}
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
		r.Stride, r.Room = uintptr(stride), stride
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
			q.dropped++
		case unix.EAGAIN:
			calls--
		default:
			q.orphaned = errno == unix.ENXIO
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
		failed := min(q.dropped, done-r.Done)
		q.dropped -= failed
		r.Complete(done - failed)
		r.Fail(done)
		mmio.Publish(q.completed.consumer, done)
	}
	if q.orphaned { // nothing will complete the rest
		r.Fail(r.Flushed)
	}
}
