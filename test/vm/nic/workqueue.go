package nic

import (
	"fmt"

	"github.com/millrace-io/millrace/test/vm/ifc"
)

// Queue states.
const (
	stateReset = 0
	stateReady = 1
	stateError = 3
)

// Syndromes of error CQEs.
const (
	lengthError     = 0x01
	operationError  = 0x02
	protectionError = 0x04
	flushed         = 0x05
)

// Queue types, as events name them.
const (
	typeQP = 0
	typeRQ = 1
	typeSQ = 2
)

const segmentSize = 16

// A fault is why a WQE could not be carried out.
type fault struct {
	syndrome byte
	reason   string
}

func faultf(syndrome byte, format string, args ...any) *fault {
	return &fault{syndrome, fmt.Sprintf(format, args...)}
}

// workQueue is what send and receive queues have in common.
type workQueue struct {
	id, pd, userIndex uint32
	queueType         byte
	state             uint32
	flushInError      bool
	spoiled           bool // the next WQE is to fail
	ring              ring
	record            record
	size, stride      int
	cq                *cq
	done              uint16 // entries consumed
}

func (w *workQueue) close() { w.state = stateReset }

// newWorkQueue reads an RQ or SQ context and returns the objects it depends on.
func (d *Device) newWorkQueue(ctx ifc.View, queueType byte) (workQueue, []*object) {
	wq := ctx.Sub("wq")
	completions, pd := d.need(kindCQ, ctx.Get("cqn")), wq.Get("pd")
	uses := []*object{completions}
	if pd != 0 { // mlx5e's drop RQ has none
		uses = append(uses, d.need(kindPD, pd))
	}
	if ctx.Get("state") != stateReset || wq.Get("log_wq_sz") > 15 || wq.Get("log_wq_stride") < 4 {
		refuse(badParameter, "state %d, log size %d, log stride %d", ctx.Get("state"), wq.Get("log_wq_sz"), wq.Get("log_wq_stride"))
	}
	w := workQueue{
		pd: pd, userIndex: ctx.Get("user_index"), queueType: queueType, flushInError: ctx.Is("flush_in_error_en"),
		size: 1 << wq.Get("log_wq_sz"), stride: 1 << wq.Get("log_wq_stride"), cq: completions.state.(*cq),
	}
	w.record = d.placeRecord(placement{wq.Is("dbr_umem_valid"), wq.Get("dbr_umem_id"), wq.Get64("dbr_addr")}, &uses)
	w.ring = d.placeRing(placement{wq.Is("wq_umem_valid"), wq.Get("wq_umem_id"), wq.Get64("wq_umem_offset")},
		wq.Bytes("pas"), wq.Get("log_wq_pg_sz"), wq.Get("page_offset"), uint64(w.size*w.stride), &uses)
	return w, uses
}

// move changes the state, if the command has the present state right. A reset
// need not have: mlx5_ib does not learn that a queue has failed.
func (w *workQueue) move(from, to uint32) {
	legal := to == stateReset || to == stateReady && from != stateError || to == stateError && from == stateReady
	if from != w.state && to != stateReset {
		refuse(badState, "queue %#x is in state %d, not %d", w.id, w.state, from)
	} else if !legal {
		refuse(badParameter, "queue %#x cannot go from state %d to %d", w.id, from, to)
	}
	if w.state = to; to == stateReset {
		w.done = 0
	}
}

// newCQE starts a CQE for the entry that the queue is working on.
func (d *Device) newCQE(w *workQueue, opcode byte) *cqe {
	e := &cqe{cqeOpOwn: opcode << 4}
	be.PutUint32(e[cqeUserIndex:], w.userIndex)
	be.PutUint64(e[cqeTimestamp:], d.clock())
	be.PutUint32(e[cqeQueue:], w.id)
	be.PutUint16(e[cqeCounter:], w.done)
	return e
}

func (d *Device) errorCQE(w *workQueue, opcode, syndrome byte) *cqe {
	e := d.newCQE(w, opcode)
	be.PutUint64(e[cqeTimestamp:], 0)
	e[cqeSyndrome] = syndrome
	return e
}

// takeSpoil reports, once, that the WQE in hand is to fail, and stops the queue.
func (w *workQueue) takeSpoil() bool {
	if !w.spoiled {
		return false
	}
	w.spoiled, w.state = false, stateError
	return true
}

// kill stops a queue whose error cannot be told in a CQE.
func (d *Device) kill(w *workQueue) {
	if w.state != stateReady {
		return
	}
	w.state = stateError
	data := [28]byte{20: w.queueType}
	be.PutUint32(data[24:], w.id)
	d.raise(eventWQFatal, 0, data)
}
