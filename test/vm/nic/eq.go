package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// Event types.
const (
	eventCompletion = 0x00
	eventCQError    = 0x04
	eventWQFatal    = 0x05
	eventPort       = 0x09
	eventCommand    = 0x0a
)

const counterMask = 0xffffff // EQ and CQ counters have 24 bits

type eq struct {
	ring                 ring
	logSize, vector, uar uint32
	events               uint64
	produced, consumed   uint32
	armed, closed        bool
}

func (q *eq) close() { q.closed = true }

func (d *Device) createEQ(in, out ifc.View) {
	c := in.Sub("eq_context_entry")
	q := &eq{logSize: c.Get("log_eq_size"), vector: c.Get("intr"), uar: c.Get("uar_page"), events: be.Uint64(in.Bytes("event_bitmask"))}
	if q.vector >= msixVectors {
		refuse(badParameter, "interrupt vector %d", q.vector)
	}
	q.ring = d.mapRing(in.Bytes("pas"), c.Get("log_page_size"), 0, 64<<q.logSize)
	d.need(kindUAR, q.uar)
	d.create(kindEQ, out, q)
}

func (d *Device) updateEQ(id, consumed uint32, arm bool) {
	q := find[eq](d, kindEQ, id)
	if q == nil {
		d.logf("fault: doorbell for unknown EQ %#x", id)
		return
	}
	q.consumed, q.armed = consumed, q.armed || arm
	d.signalEQ(q)
}

func (d *Device) signalEQ(q *eq) {
	if q.armed && q.produced&counterMask != q.consumed {
		q.armed = false
		d.interrupt(q.vector)
	}
}

func (d *Device) postEvent(q *eq, event, subtype byte, data [28]byte) {
	if q.closed {
		return
	}
	if (q.produced-q.consumed)&counterMask >= 1<<q.logSize {
		d.logf("fault: EQ overrun; event %#x is lost", event)
		return
	}
	e := [64]byte{1: event, 3: subtype, 63: byte(q.produced >> q.logSize & 1)}
	copy(e[32:], data[:])
	publish(q.ring.at(int(q.produced%(1<<q.logSize))*64, 64), e[:])
	q.produced++
	d.signalEQ(q)
}

func (d *Device) listeners(event byte) (queues []*eq) {
	for _, o := range d.objects[kindEQ] {
		if q := o.state.(*eq); q.events>>event&1 != 0 {
			queues = append(queues, q)
		}
	}
	return queues
}

// raise posts an asynchronous event to the EQs that asked for its type.
func (d *Device) raise(event, subtype byte, data [28]byte) {
	for _, q := range d.listeners(event) {
		d.postEvent(q, event, subtype, data)
	}
}
