package softnic

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	qpTypeRawPacket = 8
	blockSize       = 64
)

// From enum ib_qp_state.
const (
	qpReset, qpInit, qpReadyToReceive, qpReadyToSend = 0, 1, 2, 3
	qpError                                          = 6
)

// A sendQueue is a raw-packet queue pair with no receive side.
type sendQueue struct {
	object
	ring
	translator
	cq         *completionQueue
	uar        *uar
	userHandle uint64
	number     uint32
	counterSet uint32
	signalAll  bool

	qpState uint8
	state   uint32
	// kernelState is what the kernel tells firmware that state is. Only commands,
	// and so QUERY_QP, refresh it.
	kernelState uint32
	syndrome    uint8 // for the next entry of a stopped queue
	resets      int   // tells a send in progress that its queue is gone

	// In blocks: head <= fetchTo <= posted. The first stretch is fetched at due.
	head, fetchTo, posted uint16
	due                   time.Time
}

func (q *sendQueue) page() *uar { return q.uar }

// createPlainQP moves the fields to where the extended command has them.
func (r *request) createPlainQP() error {
	r.in, _ = sized(r.in[8:], 64)
	return r.createQP()
}

func (r *request) createQP() error {
	const hasTable = 1
	switch {
	case r.in[45] != qpTypeRawPacket || r.in[46] != 0 || r.in[47] != 0 || r.in.u32(48)&^hasTable != 0 || r.in.u32(52) != 0:
		return refuse(unix.EINVAL, "wrong type, flags or reserved fields")
	case r.card.cfg.NoNetRaw:
		return refuse(unix.EPERM, "needs CAP_NET_RAW")
	case r.cqeVersion == 0:
		return refuse(unix.EINVAL, "raw queue pairs need version 1 completions")
	}
	pd, err := lookup[*domain](r.context, r.in.u32(8))
	if err != nil {
		return err
	}
	if r.in.u32(48) == hasTable {
		return r.createRSS(pd)
	}
	return r.createSendQueue(pd)
}

func (r *request) createSendQueue(pd *domain) (err error) {
	const hasUARPage = 0x400
	in, count := r.driverIn, r.driverIn.u32(16)
	switch {
	case r.in.u32(28) > maxQueue || in.u32(20) != 0 || in.u32(24) != 0:
		return refuse(unix.EINVAL, "wrong sizes for the receive side")
	case r.in.u32(28) != 0:
		return refuse(unix.EOPNOTSUPP, "this card receives only through work queues")
	case count == 0 || count&(count-1) != 0 || count > maxQueue:
		return refuse(unix.EINVAL, "a send queue of %d blocks", count)
	case in.u32(28) != hasUARPage || in.u32(32) >= 0xffffff || !zero(in[54:]):
		return refuse(unix.EINVAL, "wrong flags, user index or reserved fields")
	}
	r.tolerate(r.in.u32(24) == 0 || in.u32(36) > indexMask || !zero(in[48:54]), "max_send_wr is 0, or unused bits are set")
	c := r.card
	q := &sendQueue{translator: translator{domain: pd}, userHandle: r.in.u64(0), number: c.nextNumber(), signalAll: r.in[44] != 0}
	if q.cq, err = lookup[*completionQueue](r.context, r.in.u32(12)); err != nil {
		return err
	}
	receiveCQ, err := lookup[*completionQueue](r.context, r.in.u32(16))
	if err != nil {
		return err
	}
	if q.uar, err = r.uarNumbered(in.u32(36) & indexMask); err != nil {
		return err
	}
	if q.ring, err = c.pinRing(&q.object, in.u64(40), in.u64(8), count, blockSize); err != nil {
		return err
	}
	c.sendQueues = append(c.sendQueues, q)
	q.onDestroy(func() {
		q.reset()
		c.sendQueues = without(c.sendQueues, q)
	})
	r.out.put32(0, r.add(q, "QP", pd, q.cq, receiveCQ, q.uar), q.number, r.in.u32(24), 0, r.in.u32(32))
	return nil
}

func (r *request) queryQP() error {
	q, err := lookup[*sendQueue](r.context, r.in.u32(8))
	if err != nil {
		return err
	}
	// A stopped send-only queue pair still reads as ready (sqrq_state_to_qp_state).
	q.kernelState = q.state
	r.out[108], r.out[109], r.out[116] = q.qpState, q.qpState, portNumber
	return nil
}

// modifyQP follows ib_modify_qp_is_ok and modify_raw_packet_qp.
func (r *request) modifyQP() error {
	const hasState, hasPort, known = 1, 0x20, 1<<21 - 1
	q, err := lookup[*sendQueue](r.context, r.in.u32(64))
	if err != nil {
		return err
	}
	to, mask := r.in[96], r.in.u32(68)
	if mask&hasState == 0 {
		to, mask = q.qpState, mask|hasState
	}
	switch {
	case mask&^known != 0:
		return refuse(unix.EOPNOTSUPP, "mask %#x", mask)
	case mask == hasState && to == q.qpState && (to == qpInit || to == qpReadyToSend):
		return nil
	case to == qpError && q.kernelState != stateReady:
		return refuse(unix.EINVAL, "only a queue that is ready can be stopped")
	case to != qpReset && to != qpError && (to != q.qpState+1 || to > qpReadyToSend):
		return refuse(unix.EINVAL, "from state %d to %d", q.qpState, to)
	case mask != hasState|uint32(bit(to == qpInit, hasPort)) || to == qpInit && r.in[104] != portNumber:
		return refuse(unix.EINVAL, "mask %#x and port %d for state %d", mask, r.in[104], to)
	case q.kernelState != q.state:
		return refuse(unix.EINVAL, "the card has stopped the queue, which the kernel learns only by QUERY_QP")
	case to == qpReadyToSend && q.word(1) != 0:
		return refuse(unix.EINVAL, "the doorbell record is not 0")
	}
	switch q.qpState = to; to {
	case qpReset:
		q.reset()
	case qpReadyToSend:
		q.state = stateReady
	case qpError:
		q.state, q.syndrome = stateError, syndromeFlushed
	}
	q.kernelState = q.state
	return nil
}

// reset forgets the entries that were not yet fetched.
func (q *sendQueue) reset() {
	q.state, q.head, q.fetchTo, q.posted = stateReset, 0, 0, 0
	q.resets++
}

func (q *sendQueue) fail(syndrome uint8) {
	if q.state == stateReady {
		q.state, q.syndrome = stateError, syndrome
		q.cq.context.report(q.userHandle, eventQPFatal)
	}
}

func (q *sendQueue) fault(format string, args ...any) {
	q.cq.context.card.fault("send queue %#x: "+format, append([]any{q.number}, args...)...)
}

func (q *sendQueue) readRecord() {
	record := q.word(1)
	switch ahead := uint16(record) - q.head; {
	case q.state == stateReset:
	case record <= 0xffff && uint32(ahead) <= q.size && ahead >= q.posted-q.head:
		q.posted = uint16(record)
	case q.state == stateReady:
		q.fault("its record claims %d blocks, with %d fetched and room for %d", record, q.head, q.size)
		q.fail(syndromeOperation)
	}
}

// checkBell holds a doorbell to the first 8 bytes of a posted entry. That entry
// may be gone already, if the record was read for an earlier doorbell.
func (q *sendQueue) checkBell(first, second uint32) {
	index := uint16(first >> 8)
	switch ahead := index - q.head; {
	case q.state == stateReset:
		q.fault("a doorbell before the queue is ready")
	case q.state == stateError || uint32(ahead) >= q.size:
	case ahead >= q.posted-q.head:
		q.fault("a doorbell for block %d, which the record does not cover", index)
	case be.Uint64(q.block(index)) != uint64(first)<<32|uint64(second):
		q.fault("a doorbell that differs from the start of entry %d", index)
	}
}

func (q *sendQueue) block(n uint16) []byte {
	return q.entries[uint32(n)&(q.size-1)*blockSize:][:blockSize]
}
