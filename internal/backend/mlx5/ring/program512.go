package ring

import (
	"bytes"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A program512 has take512 check and describe a packet in 32 lanes. It works out
//
//	x := pick(the completion, 64 bytes of the frame from window) & mask
//	y := x - shuffle(x, minus) - bias
//
// and takes the packet if no lane of y is above its limit. The first 16 lanes
// are then its packet.Desc, but for the frame's address and the flow.
type program512 struct {
	pick, minus       [64]byte
	mask, bias, limit [32]uint16
	window            uintptr
}

func (p *program512) index(s source) byte {
	if s >= CQESize {
		s -= source(p.window)
	}
	return byte(s)
}

// set gives a lane the big-endian field at a source, less bias, up to limit.
func (p *program512) set(lane int, s source, mask uint16, bias, limit int) {
	p.pick[2*lane], p.pick[2*lane+1] = p.index(s+1), p.index(s)
	p.mask[lane], p.bias[lane], p.limit[lane] = mask, uint16(bias), uint16(limit)
}

func newProgram512(l layout, room int) (p program512) {
	const (
		laneUDPLen = 16 + iota
		laneIPLen
		laneOuterLen
		laneChecksum
		laneSize
		laneSizeHigh
		firstFixed
	)
	p.minus = [64]byte(bytes.Repeat([]byte{noByte}, len(p.minus)))
	if l.udpAt+6 > 64 || l.v6 && l.udpAt+8 > 64 { // only IPv6 needs the checksum field
		p.window = 12
	}
	for lane, value := range l.constants() {
		p.set(lane, 0, 0, -int(value), 0xffff)
	}
	for i := range 4 {
		p.set(laneStamp+i, stampSource+source(6-2*i), 0xffff, 0, 0xffff)
	}
	p.set(lanePayloadLen, inFrame(l.udpAt+4), 0xffff, packet.UDPSize, maxVectorFrame)
	p.set(laneTrailer, sizeSource+2, 0xffff, l.udpAt, maxVectorFrame)
	subtract(p.minus[:], laneTrailer, lanePayloadLen)

	ipLenAt, excess := l.ipLength()
	p.set(laneUDPLen, inFrame(l.udpAt+4), 0xffff, 0, 0xffff)
	p.set(laneIPLen, inFrame(ipLenAt), 0xffff, excess, 0)
	subtract(p.minus[:], laneIPLen, laneUDPLen)
	if l.gre > 0 {
		p.set(laneOuterLen, inFrame(l.outerAt+2), 0xffff, l.udpAt-l.outerAt, 0)
		subtract(p.minus[:], laneOuterLen, laneUDPLen)
	}
	if l.v6 { // it must have a checksum
		p.set(laneChecksum, inFrame(l.udpAt+6), 0xffff, 1, 0xfffe)
	}
	p.set(laneSize, sizeSource+2, 0xffff, 0, min(room, maxVectorFrame))
	p.set(laneSizeHigh, sizeSource, 0xffff, 0, 0)
	for i, f := range append(l.fixedBytes(), fixedByte{opcodeSource, 0xf0, cqeReceived << 4}) {
		lane, shift := firstFixed+i/2, i%2*8
		p.pick[2*firstFixed+i] = p.index(f.at)
		p.mask[lane] |= uint16(f.mask) << shift
		p.bias[lane] |= uint16(f.value) << shift
	}
	return p
}
