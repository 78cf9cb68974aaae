package nic

import "bytes"

// An arrival is a packet with what steering found out about it.
type arrival struct {
	*packet
	tag, hash uint32
	hashType  byte
	tunnels   bool
}

// deliver places a packet in a receive queue.
func (d *Device) deliver(q *rq, a arrival) {
	if q.state == stateError {
		d.flushRQ(q)
	}
	if q.state != stateReady || !d.hasBuffer(q) {
		return
	}
	if q.takeSpoil() {
		d.failWQE(q, protectionError)
		d.flushRQ(q)
		return
	}
	e := d.newCQE(&q.workQueue, cqeReceived)
	frame := a.frame
	if q.stripVLAN && a.outer.tagType == etherCVLAN {
		frame = append(frame[:12:12], frame[16:]...)
		e[cqeHeaders] |= 1
		be.PutUint16(e[cqeVLAN:], a.outer.tag)
	}
	a.describe(e)
	be.PutUint16(e[cqeChecksum:], onesSum(frame[ethernetSize:]))

	place := d.placeWhole
	if q.isStriding() {
		place = d.placeInStrides
	}
	if f := place(q, frame, e); f != nil {
		d.logf("fault: RQ %#x WQE %d: %s (syndrome %#x)", q.id, q.done, f.reason, f.syndrome)
		d.failWQE(q, f.syndrome)
		if f.syndrome != lengthError { // that one costs only its WQE
			q.state = stateError
			d.flushRQ(q)
		}
	}
}

// hasBuffer reports whether a WQE is posted, and counts the drop if none is.
func (d *Device) hasBuffer(q *rq) bool {
	n := q.available()
	if n > q.size {
		d.logf("fault: RQ %#x has %d entries, but its doorbell record claims %d outstanding", q.id, q.size, n)
		d.kill(&q.workQueue)
		return false
	}
	if c := find[qCounter](d, kindQCounter, q.counterSet); n == 0 && c != nil {
		c.outOfBuffer++
	}
	return n > 0
}

// placeWhole gives a frame a WQE of its own.
func (d *Device) placeWhole(q *rq, frame []byte, e *cqe) *fault {
	rest := frame
	for i := 0; len(rest) > 0; i++ {
		if i == q.stride/segmentSize || pointerAt(q.segment(i)).key == endOfListKey {
			return faultf(lengthError, "a frame of %d bytes does not fit in %d", len(frame), len(frame)-len(rest))
		}
		p := pointerAt(q.segment(i))
		n := min(p.size, len(rest))
		part := rest[:n:n]
		if q.endPadding && n == len(rest) { // up to the end of the cache line, or of the buffer
			part = append(part, bytes.Repeat([]byte{0xee}, min(p.size-n, int(-(p.addr+uint64(n))%64)))...)
		}
		if f := d.scatter(q.pd, p.key, p.addr, part); f != nil {
			return f
		}
		rest = rest[n:]
	}
	be.PutUint32(e[cqeByteCount:], uint32(len(frame)))
	q.advance()
	d.completeReceive(q.cq, e)
	return nil
}

// describe fills in the parser's and the hash's findings. Under a TIR with
// tunnel offload, the header types are those of the inner packet.
func (a arrival) describe(e *cqe) {
	be.PutUint32(e[cqeQueue:], a.tag)
	be.PutUint32(e[cqeHash:], a.hash)
	e[cqeHashType] = a.hashType
	h := a.innermost(a.tunnels)
	if h == &a.inner {
		e[cqeTunnel] = byte(1 | bit(a.outer.version == 6)<<1)
	}
	e[cqeValid] = byte(1 | bit(a.outer.l3OK() && h.l3OK())<<1 | bit(h.l4OK())<<2)
	if h.version != 0 {
		e[cqeHeaders] |= byte(1<<2<<bit(h.version == 4) | bit(h.fragment)<<7)
	}
	if !h.hasPorts() {
		return
	}
	const tcpNoAck, udp, tcpAckOnly, tcpAckData = 1, 2, 3, 4
	switch l4 := h.frame[h.l4:h.end]; {
	case h.protocol == protoUDP:
		e[cqeHeaders] |= udp << 4
	case l4[13]&0x10 == 0:
		e[cqeHeaders] |= tcpNoAck << 4
	case len(l4) <= int(l4[12]>>4)*4:
		e[cqeHeaders] |= tcpAckOnly << 4
	default:
		e[cqeHeaders] |= tcpAckData << 4
	}
}
