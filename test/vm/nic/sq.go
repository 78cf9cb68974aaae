package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// WQE opcodes.
const (
	opNop         = 0x00
	opSend        = 0x0a
	opLSO         = 0x0e
	opUMR         = 0x25
	opMultiPacket = 0x29
)

const blockSize = 64 // send queues are counted in basic blocks

// An sq is an Ethernet send queue, or the send half of one of the kernel's QPs.
type sq struct {
	workQueue
	uar    uint32
	domain uint32 // the transport domain of its TIS
	umr    bool
}

func (d *Device) createTIS(in, out ifc.View) {
	d.create(kindTIS, out, nil, d.need(kindDomain, in.Get("ctx.transport_domain")))
}

func (d *Device) queryTIS(in, out ifc.View) {
	out.Set("tis_context.transport_domain", d.need(kindTIS, in.Get("tisn")).uses[0].id)
}

func (d *Device) createSQ(in, out ifc.View) {
	ctx := in.Sub("ctx")
	w, uses := d.newWorkQueue(ctx, typeSQ)
	q := &sq{workQueue: w, uar: ctx.Get("wq.uar_page"), umr: ctx.Is("reg_umr")}
	if q.stride != blockSize {
		refuse(badParameter, "stride %d", q.stride)
	}
	if ctx.Is("tis_lst_sz") {
		tis := d.need(kindTIS, ctx.Get("tis_num_0"))
		uses, q.domain = append(uses, tis), tis.uses[0].id
	}
	d.need(kindUAR, q.uar)
	q.id = d.create(kindSQ, out, q, uses...).id
}

func (d *Device) modifySQ(in, _ ifc.View) {
	q := d.need(kindSQ, in.Get("sqn")).state.(*sq)
	if q.move(in.Get("sq_state"), in.Get("ctx.state")); q.state == stateError {
		d.runSQ(q, q.posted())
	}
}

func (d *Device) querySQ(in, out ifc.View) {
	q := d.need(kindSQ, in.Get("sqn")).state.(*sq)
	out.Sub("sq_context").Fill(ifc.Fields{"state": q.state, "cqn": q.cq.id, "wq.hw_counter": uint32(q.done)})
}

func (d *Device) createQP(in, out ifc.View) {
	c := in.Sub("qpc")
	q := &sq{uar: c.Get("uar_page"), umr: true}
	q.workQueue = workQueue{userIndex: c.Get("user_index"), queueType: typeQP, flushInError: true, stride: blockSize}
	if c.Is("no_sq") {
		q.id = d.create(kindQP, out, q).id
		return
	}
	completions, logPage := d.need(kindCQ, c.Get("cqn_snd")), c.Get("log_page_size")
	offset := pageOffset(c.Get("page_offset"), logPage)
	if c.Get("rq_type") == 0 { // the receive ring comes first
		offset += segmentSize << (c.Get("log_rq_size") + c.Get("log_rq_stride"))
	}
	q.size, q.cq, q.record = 1<<c.Get("log_sq_size"), completions.state.(*cq), d.mapRecord(c.Get64("dbr_addr"))
	q.ring = d.mapRing(in.Bytes("pas"), logPage, offset, uint64(q.size*blockSize))
	q.id = d.create(kindQP, out, q, completions).id
}

// initQP takes the protection domain, which a UMR QP does not have until now.
func (d *Device) initQP(in, _ ifc.View) {
	d.need(kindQP, in.Get("qpn")).state.(*sq).pd = in.Get("qpc.pd")
}

func moveQP(state uint32) handler {
	return func(d *Device, in, _ ifc.View) {
		q := d.need(kindQP, in.Get("qpn")).state.(*sq)
		if q.state = state; state == stateReset {
			q.done = 0
		}
	}
}

func (q *sq) posted() uint16 { return uint16(q.record.load(1)) }

// ringSQ takes a send doorbell, which repeats the start of the last WQE posted.
func (d *Device) ringSQ(uar, id uint32, index uint16) {
	q := find[sq](d, kindSQ, id)
	if q == nil {
		q = find[sq](d, kindQP, id)
	}
	switch {
	case q == nil || q.size == 0:
		d.logf("fault: doorbell for unknown SQ %#x", id)
		return
	case q.uar != uar:
		d.logf("fault: doorbell for SQ %#x on UAR %d; its own is UAR %d", id, uar, q.uar)
		return
	case q.state == stateReset:
		d.logf("fault: doorbell for SQ %#x, which is not ready", id)
		return
	}
	posted := q.posted()
	if int16(posted-index) <= 0 {
		d.logf("fault: doorbell for WQE %d of SQ %#x, but the doorbell record says %d posted", index, id, posted)
	}
	if d.cfg.TxDelay == 0 {
		d.runSQ(q, posted)
		return
	}
	d.after(d.cfg.TxDelay, func() {
		if q.state != stateReset && posted-q.done <= q.posted()-q.done { // unless overtaken
			d.runSQ(q, posted)
		}
	})
}

// runSQ carries out the WQEs before posted. After an error it flushes them.
func (d *Device) runSQ(q *sq, posted uint16) {
	if int(posted-q.done) > q.size {
		d.logf("fault: SQ %#x has %d blocks, but %d are outstanding", q.id, q.size, posted-q.done)
		d.kill(&q.workQueue)
		return
	}
	for q.done != posted {
		wqe, blocks, f := q.fetch(int(posted - q.done))
		var e *cqe
		if q.state == stateError {
			if q.flushInError {
				e = d.errorCQE(&q.workQueue, cqeSendError, flushed)
			}
		} else if q.takeSpoil() {
			e = d.errorCQE(&q.workQueue, cqeSendError, protectionError)
		} else {
			if f == nil {
				f = d.executeWQE(q, wqe)
			}
			if f != nil {
				d.logf("fault: SQ %#x WQE %d: %s (syndrome %#x)", q.id, q.done, f.reason, f.syndrome)
				q.state = stateError
				e = d.errorCQE(&q.workQueue, cqeSendError, f.syndrome)
			} else if wantsCQE := wqe[11]&8 != 0; wantsCQE {
				e = d.newCQE(&q.workQueue, cqeSent)
			}
		}
		q.done += uint16(blocks)
		if e != nil {
			e[cqeQueue] = wqe[3]
			d.complete(q.cq, e)
		}
	}
}

// fetch copies the next WQE, which may wrap, and checks its control segment.
func (q *sq) fetch(outstanding int) (wqe []byte, blocks int, f *fault) {
	block := func(i int) []byte { return q.ring.at((int(q.done)+i)%q.size*blockSize, blockSize) }
	wqe = append(wqe, block(0)...)
	segments := int(wqe[7] & 0x3f)
	if blocks = (segments + 3) / 4; blocks == 0 || blocks > outstanding {
		return wqe, 1, faultf(operationError, "%d segments, with %d blocks posted", segments, outstanding)
	}
	for i := 1; i < blocks; i++ {
		wqe = append(wqe, block(i)...)
	}
	if index := be.Uint16(wqe[1:]); index != q.done {
		f = faultf(operationError, "the control segment has index %d", index)
	} else if id := be.Uint32(wqe[4:]) >> 8; id != q.id {
		f = faultf(operationError, "the control segment names queue %#x", id)
	}
	return wqe[:segments*segmentSize], blocks, f
}

func (d *Device) executeWQE(q *sq, wqe []byte) *fault {
	switch op := wqe[3]; {
	case op == opNop:
		return nil
	case op == opUMR:
		return d.remapKey(q, wqe)
	case q.queueType == typeQP:
		return faultf(operationError, "RDMA transports are not modelled")
	case len(wqe) < 2*segmentSize:
		return faultf(operationError, "no Ethernet segment")
	case wqe[0] != 0:
		return faultf(operationError, "opcode modifier %#x is not modelled", wqe[0])
	case op == opSend || op == opLSO:
		return d.send(q, wqe)
	case op == opMultiPacket && !d.cfg.InlineL2:
		return d.sendMany(q, wqe)
	default:
		return faultf(operationError, "opcode %#x", op)
	}
}
