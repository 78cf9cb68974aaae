package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// In a striding RQ a WQE is a list link and one pointer to a large buffer, of
// which each frame takes a whole number of strides.
type striding struct {
	strides, strideSize int
	shift               int // bytes left free before each frame
	used                int // strides of the current WQE
}

func (q *rq) isStriding() bool { return q.layout == rqLinkedStriding || q.layout == rqCyclicStriding }

func newStriding(wq ifc.View) striding {
	if wq.Get("log_wq_stride") < 5 {
		refuse(badParameter, "a striding WQE needs two segments")
	}
	return striding{
		strides:    1 << ((wq.Get("log_wqe_num_of_strides") + 9) & 15),
		strideSize: 64 << wq.Get("log_wqe_stride_size"),
		shift:      2 * int(wq.Get("two_byte_shift_en")),
	}
}

func (q *rq) describeStrides(e *cqe, strides, bytes int) {
	be.PutUint16(e[cqeWQEID:], q.head)
	be.PutUint16(e[cqeCounter:], uint16(q.used))
	be.PutUint32(e[cqeByteCount:], uint32(strides<<16|bytes))
}

func (d *Device) placeInStrides(q *rq, frame []byte, e *cqe) *fault {
	need := (q.shift + len(frame) + q.strideSize - 1) / q.strideSize
	if need > q.strides {
		return faultf(lengthError, "a frame of %d bytes does not fit in a whole WQE", len(frame))
	}
	if left := q.strides - q.used; need > left {
		filler := d.newCQE(&q.workQueue, cqeReceived)
		q.describeStrides(filler, left, 0)
		filler[cqeByteCount] |= 0x80
		q.advance()
		if d.complete(q.cq, filler); q.state != stateReady || !d.hasBuffer(q) {
			return nil
		}
	}
	p, at := pointerAt(q.segment(1)), q.used*q.strideSize+q.shift
	if at+len(frame) > p.size {
		return faultf(lengthError, "a buffer of %d bytes for %d strides of %d", p.size, q.strides, q.strideSize)
	}
	if f := d.scatter(q.pd, p.key, p.addr+uint64(at), frame); f != nil {
		return f
	}
	q.describeStrides(e, need, q.shift+len(frame))
	if q.used += need; q.used == q.strides {
		q.advance()
	}
	d.completeReceive(q.cq, e)
	return nil
}
