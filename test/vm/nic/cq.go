package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// CQE opcodes.
const (
	cqeSent         = 0x0
	cqeReceived     = 0x2
	cqeSendError    = 0xd
	cqeReceiveError = 0xe
)

// Offsets in a CQE.
const (
	cqeTunnel    = 0
	cqeWQEID     = 2
	cqeHash      = 12
	cqeHashType  = 16
	cqeChecksum  = 20
	cqeValid     = 28
	cqeHeaders   = 29
	cqeVLAN      = 30
	cqeUserIndex = 32
	cqeByteCount = 44
	cqeTimestamp = 48
	cqeSyndrome  = 55
	cqeQueue     = 56
	cqeCounter   = 60
	cqeOpOwn     = 63
)

type cqe [64]byte

type cq struct {
	id, uar       uint32
	ring          ring
	record        record
	logSize       uint32
	stride        int
	eq            *eq
	ignoreOverrun bool
	compress      bool
	miniFormat    uint32
	ofProcess     bool // the kernel's own CQs share the UAR of its EQs
	uarSerial     int

	produced      uint32
	held          []cqe // waiting to be compressed
	armed, broken bool
}

func (q *cq) close() { q.broken = true }

func (d *Device) createCQ(in, out ifc.View) {
	c := in.Sub("cq_context")
	events := d.need(kindEQ, c.Get("c_eqn_or_apu_element"))
	q := &cq{
		uar: c.Get("uar_page"), eq: events.state.(*eq),
		logSize: c.Get("log_cq_size"), stride: 64, ignoreOverrun: c.Is("oi"),
		compress: c.Is("cqe_comp_en"), miniFormat: c.Get("mini_cqe_res_format"),
	}
	if c.Is("cqe_sz") {
		q.stride = 128
	}
	q.uarSerial, q.ofProcess = d.need(kindUAR, q.uar).serial, q.uar != q.eq.uar
	uses := []*object{events}
	// The kernel has no use for a CQ's umem fields, so its header leaves them unnamed.
	buffer := in.Bytes("reserved_at_280")
	q.record = d.placeRecord(placement{c.Is("dbr_umem_valid"), c.Get("reserved_at_20"), c.Get64("dbr_addr")}, &uses)
	q.ring = d.placeRing(placement{in.Is("cq_umem_valid"), be.Uint32(buffer[8:]), be.Uint64(buffer)},
		in.Bytes("pas"), c.Get("log_page_size"), c.Get("page_offset"), uint64(q.stride)<<q.logSize, &uses)
	q.id = d.create(kindCQ, out, q, uses...).id
}

// modifyCQ accepts interrupt moderation, which changes nothing here.
func (d *Device) modifyCQ(in, _ ifc.View) {
	d.need(kindCQ, in.Get("cqn"))
	if in.Is("op_mod") {
		refuse(badParameter, "resizing is not modelled")
	}
}

func (d *Device) armCQ(uar, id, consumed uint32) {
	q := find[cq](d, kindCQ, id)
	if q == nil || q.uar != uar {
		d.logf("fault: UAR %d armed CQ %#x, which is not its own", uar, id)
		return
	}
	q.armed = true
	if q.produced&counterMask != consumed {
		d.signalCQ(q)
	}
}

func (d *Device) signalCQ(q *cq) {
	if q.armed {
		q.armed = false
		var data [28]byte
		be.PutUint32(data[24:], q.id)
		d.postEvent(q.eq, eventCompletion, 0, data)
	}
}

// complete writes one CQE, behind any that are held for compression.
func (d *Device) complete(q *cq, e *cqe) {
	d.releaseHeld(q)
	if d.reserve(q, 1) {
		q.put(e, 1)
		d.signalCQ(q)
	}
}

func (q *cq) slot(n uint32) []byte {
	return q.ring.at(int(n%(1<<q.logSize)+1)*q.stride-64, 64)
}

// put publishes e, which stands for n entries.
func (q *cq) put(e *cqe, n int) {
	e[cqeOpOwn] |= byte(q.produced >> q.logSize & 1)
	publish(q.slot(q.produced), e[:])
	q.produced += uint32(n)
}

// reserve reports whether n more entries fit. If not, the CQ overruns.
func (d *Device) reserve(q *cq, n int) bool {
	if q.broken {
		return false
	}
	consumed := q.record.load(0) & counterMask
	if q.ignoreOverrun || (q.produced-consumed)&counterMask+uint32(n) <= 1<<q.logSize {
		return true
	}
	d.logf("fault: CQ %#x overrun: %d entries, %d produced, doorbell record says %d consumed",
		q.id, 1<<q.logSize, q.produced&counterMask, consumed)
	d.overrun(q)
	return false
}

// overrun ends a CQ for good, and stops the queues that complete on it.
func (d *Device) overrun(q *cq) {
	q.broken = true
	data := [28]byte{11: 1} // syndrome: overrun
	be.PutUint32(data[:], q.id)
	d.raise(eventCQError, 0, data)
	for _, o := range d.objects[kindRQ] {
		if w := o.state.(*rq); w.cq == q {
			d.kill(&w.workQueue)
		}
	}
	for _, o := range d.objects[kindSQ] {
		if w := o.state.(*sq); w.cq == q {
			d.kill(&w.workQueue)
		}
	}
}
