package nic

// segment cuts a large TCP or UDP send into frames with mss bytes of payload.
func (d *Device) segment(q *sq, frame []byte, mss int, checksums byte) *fault {
	p := d.parse(frame)
	if checksums&(sumInnerL3|sumInnerL4) == 0 { // the sender knows of no tunnel
		p.inner = headers{}
	}
	last := p.innermost(true)
	if !last.hasPorts() || mss == 0 {
		return faultf(operationError, "LSO needs TCP or UDP and a segment size")
	}
	headerSize := last.l4 + 8
	if last.protocol == protoTCP {
		headerSize = last.l4 + int(frame[last.l4+12]>>4)*4
	}
	if last.protocol == protoTCP && headerSize < last.l4+20 || headerSize > len(frame) {
		return faultf(operationError, "LSO with a bad TCP header length")
	}
	for at, n := headerSize, 0; at < len(frame); at, n = at+mss, n+1 {
		end := min(at+mss, len(frame))
		out := append(append([]byte(nil), frame[:headerSize]...), frame[at:end]...)
		for _, h := range []*headers{&p.outer, &p.inner} {
			if ip := out[h.l3:]; h.version == 4 {
				be.PutUint16(ip[2:], uint16(len(ip)))
				be.PutUint16(ip[4:], be.Uint16(ip[4:])+uint16(n))
			} else if h.version == 6 {
				be.PutUint16(ip[4:], uint16(len(ip)-40))
			}
		}
		if last == &p.inner && p.outer.protocol == protoUDP {
			be.PutUint16(out[p.outer.l4+4:], uint16(len(out)-p.outer.l4))
		}
		if l4 := out[last.l4:]; last.protocol == protoUDP {
			be.PutUint16(l4[4:], uint16(len(l4)))
		} else {
			const fin, psh, cwr = 0x01, 0x08, 0x80
			be.PutUint32(l4[4:], be.Uint32(l4[4:])+uint32(at-headerSize))
			if n > 0 {
				l4[13] &^= cwr
			}
			if end < len(frame) {
				l4[13] &^= fin | psh
			}
		}
		d.transmit(q, out, checksums)
	}
	return nil
}
