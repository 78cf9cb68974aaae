package softnic

import (
	"math/bits"

	"golang.org/x/sys/unix"
)

const segmentSize = 16

// The states of a work queue, and of the hardware's side of a send queue.
const (
	stateReset = iota
	stateReady
	stateError
)

// A workQueue is a receive queue with one data segment an entry.
type workQueue struct {
	object
	ring
	translator
	striding
	counters          *counterSet // nil for the port's
	cq                *completionQueue
	userHandle        uint64
	number, userIndex uint32
	endPadding        bool

	state       uint32
	kernelState uint32 // the last that a command set
	head        uint16
	posted      uint16 // as of the last look at the record
}

func (q *workQueue) page() *uar { return q.cq.uar }

func (r *request) createWQ() (err error) {
	const knownFlags, endPadding, signature = 0xf, 8, 1
	in, count := r.driverIn, r.driverIn.u32(16)
	r.tolerate(r.in.u32(32)&^knownFlags != 0 || in.u32(28)&^signature != 0 || in.u32(32) == 0 && !zero(in[36:]), "unknown flags or unused fields are set")
	switch {
	case in.u32(28)&signature != 0 || r.driverOutSize > 0 && r.driverOutSize < len(r.driverOut):
		return refuse(unix.EINVAL, "signed entries, or too short a response")
	case r.in.u32(0) != 0 || r.in.u32(32)&knownFlags&^endPadding != 0:
		return refuse(unix.EOPNOTSUPP, "this card has only end padding of the core's optional receive queue features")
	case r.in.u32(4) != 0 || r.in.u32(24) > maxQueue || count == 0 || count > maxQueue:
		return refuse(unix.EINVAL, "wrong type or size")
	}
	q := &workQueue{userHandle: r.in.u64(8), number: r.card.nextNumber(), userIndex: in.u32(24), endPadding: r.in.u32(32)&endPadding != 0}
	if q.striding, err = r.striding(); err != nil {
		return err
	} else if 1<<in.u32(20) != q.entrySize() {
		return refuse(unix.EINVAL, "entries of 2^%d bytes", in.u32(20))
	}
	if q.domain, err = lookup[*domain](r.context, r.in.u32(16)); err != nil {
		return err
	}
	if q.cq, err = lookup[*completionQueue](r.context, r.in.u32(20)); err != nil {
		return err
	}
	if q.ring, err = r.card.pinRing(&q.object, in.u64(0), in.u64(8), 1<<(bits.Len32(count)-1), q.entrySize()); err != nil {
		return err
	}
	if q.size != count {
		r.card.fault("%s: %d entries are silently rounded down to %d", CreateWQ, count, q.size)
	}
	q.cq.workQueues = append(q.cq.workQueues, q)
	q.onDestroy(func() {
		q.countOn(nil)
		q.cq.workQueues = without(q.cq.workQueues, q)
	})
	r.out.put32(4, uint32(len(r.out)), r.add(q, "WQ", q.domain, q.cq), r.in.u32(24), r.in.u32(28), q.number)
	return nil
}

func (r *request) modifyWQ() error {
	const hasState, hasCurrent = 1, 2
	q, err := lookup[*workQueue](r.context, r.in.u32(4))
	if err != nil {
		return err
	}
	mask, to, from := r.in.u32(0), r.in.u32(8), q.kernelState
	if mask&hasCurrent != 0 {
		from = r.in.u32(12)
	}
	switch {
	case !zero(r.driverIn):
		return refuse(unix.EOPNOTSUPP, "reserved fields are set")
	case mask&^hasCurrent != hasState || max(from, to) > stateError:
		return refuse(unix.EINVAL, "wrong mask or state")
	case from != q.state && from != stateReset && q.state != stateReset:
		return unix.EINVAL // a driver cannot know whether the card has stopped the queue
	case from != q.state || from == stateReset && to != stateReady || from == stateError && to != stateReset:
		return refuse(unix.EINVAL, "from state %d to %d, in state %d", from, to, q.state)
	case from == stateReset && q.word(0) != 0:
		return refuse(unix.EINVAL, "the doorbell record is not 0")
	}
	q.state = to
	q.kernelState = to
	if to == stateReset {
		q.cq.closeBlock()
		q.head, q.posted, q.used = 0, 0, 0
	} else if from == stateReset {
		q.countOn(nil) // mlx5_ib_modify_wq
	}
	return nil
}

// hasEntry reports whether the driver has posted an entry that is still unused.
func (q *workQueue) hasEntry() bool {
	if q.head != q.posted {
		return true
	}
	record := q.word(0)
	if record > 0xffff || uint32(uint16(record)-q.head) > q.size {
		if q.state == stateReady {
			q.cq.context.card.fault("receive queue %#x: its record claims %d entries, with %d used and room for %d", q.number, record, q.head, q.size)
			q.fail()
		}
		return false
	}
	q.posted = uint16(record)
	return q.head != q.posted
}

func (q *workQueue) fail() {
	if q.state == stateReady {
		q.state = stateError
		q.cq.context.report(q.userHandle, eventWQFatal)
	}
}

// reject uses up an entry on an error completion.
func (q *workQueue) reject(syndrome uint8) {
	q.cq.commitError(opcodeReceiveError, syndrome, q.number, uint32(q.strides-q.used)<<16, q.head)
	q.advance()
}

func (q *workQueue) advance() { q.head, q.used = q.head+1, 0 }

// flush gives back the entries of a stopped queue.
func (q *workQueue) flush() {
	for q.state == stateError && q.hasEntry() {
		q.reject(syndromeFlushed)
	}
}
