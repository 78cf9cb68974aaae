package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// Types of receive queue.
const (
	rqCyclic         = 1
	rqLinkedStriding = 2
	rqCyclicStriding = 3
)

type rq struct {
	workQueue
	layout     uint32
	head       uint16 // index of the WQE that is next in line
	stripVLAN  bool
	endPadding bool
	counterSet uint32
	striding
}

func (d *Device) createRQ(in, out ifc.View) {
	ctx := in.Sub("ctx")
	w, uses := d.newWorkQueue(ctx, typeRQ)
	q := &rq{workQueue: w, layout: ctx.Get("wq.wq_type"), stripVLAN: !ctx.Is("vsd"), endPadding: ctx.Is("wq.end_padding_mode")}
	if ctx.Is("mem_rq_type") || ctx.Is("wq.wq_signature") {
		refuse(badParameter, "shared and signed receive queues are not modelled")
	}
	if q.isStriding() {
		q.striding = newStriding(ctx.Sub("wq"))
	}
	q.id = d.create(kindRQ, out, q, uses...).id
	d.setCounter(q, ctx)
}

func (d *Device) setCounter(q *rq, ctx ifc.View) {
	if q.counterSet = ctx.Get("counter_set_id"); d.cfg.Trace {
		d.cfg.Log.Printf("command: RQ %#x counts on Q counter %d", q.id, q.counterSet)
	}
}

func (d *Device) modifyRQ(in, _ ifc.View) {
	const changeStrip, changeCounter = 1 << 1, 1 << 3
	q, ctx, changes := d.need(kindRQ, in.Get("rqn")).state.(*rq), in.Sub("ctx"), in.Get64("modify_bitmask")
	q.move(in.Get("rq_state"), ctx.Get("state"))
	if changes&changeStrip != 0 {
		q.stripVLAN = !ctx.Is("vsd")
	}
	if changes&changeCounter != 0 {
		d.setCounter(q, ctx)
	}
	switch q.state {
	case stateReset:
		q.head, q.used = 0, 0
	case stateError:
		d.flushRQ(q)
	}
}

func (d *Device) queryRQ(in, out ifc.View) {
	q := d.need(kindRQ, in.Get("rqn")).state.(*rq)
	out.Sub("rq_context").Fill(ifc.Fields{
		"state": q.state, "cqn": q.cq.id, "counter_set_id": q.counterSet, "wq.hw_counter": uint32(q.done),
	})
}

// available counts the WQEs that are posted and not yet consumed.
func (q *rq) available() int { return int(uint16(q.record.load(0)) - q.done) }

// segment returns part i of the WQE that is next in line.
func (q *rq) segment(i int) []byte {
	return q.ring.at(int(q.head)%q.size*q.stride+i*segmentSize, segmentSize)
}

// advance consumes a WQE. Do so before its last CQE hands it back to the driver.
func (q *rq) advance() {
	if q.layout == rqLinkedStriding {
		q.head = be.Uint16(q.segment(0)[2:])
	} else {
		q.head++
	}
	q.done++
	q.used = 0
}

// failWQE consumes the next WQE with an error CQE.
func (d *Device) failWQE(q *rq, syndrome byte) {
	e := d.errorCQE(&q.workQueue, cqeReceiveError, syndrome)
	if q.isStriding() {
		q.describeStrides(e, q.strides-q.used, 0)
	}
	q.advance()
	d.complete(q.cq, e)
}

func (d *Device) flushRQ(q *rq) {
	for n := min(q.available(), q.size); n > 0 && q.flushInError; n-- {
		d.failWQE(q, flushed)
	}
}
