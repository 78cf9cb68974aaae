package ring

import (
	"unsafe"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/mem"
	"github.com/millrace-io/millrace/internal/packet"
)

// A shape is a program for takeVector, which checks and describes one kind of
// packet in 32 lanes of 16 bits. For each packet it works out
//
//	x := pick(the completion, 64 bytes of the frame) & mask
//	y := x - shuffle(x, minus) - bias
//
// and takes the packet if no lane of y is above its limit. The first 16 lanes
// are then its packet.Desc, but for the frame's address and the flow.
type shape struct {
	pick, minus       [64]byte
	mask, bias, limit [32]uint16

	window, portAt uintptr
	dst4At         uintptr // 0 for IPv6
	inGRE          uintptr // 1 if so: the outer header's sum must be checked
}

// The lanes. A shuffle stays within a group of eight, so lanes that subtract lie
// beside their operands.
const (
	laneStamp      = 4
	lanePayloadAt  = 8
	lanePayloadLen = 10
	laneTrailer    = 11
	laneIPAt       = 12
	laneUDPAt      = 13
	laneEncap      = 15

	laneUDPLen   = 16
	laneIPLen    = 17
	laneOuterLen = 18
	firstFree    = 19
)

// maxVectorFrame keeps sums of lengths from wrapping a lane.
const maxVectorFrame = 0x3fff

type shapeBuilder struct {
	*shape
	free int
}

// inFrame returns the source of a frame's byte; a completion's is its offset.
func (b *shapeBuilder) inFrame(at int) int { return CQESize + at - int(b.window) }

// set gives a lane the big-endian field at a source, less bias, up to limit.
func (b *shapeBuilder) set(lane, source int, mask uint16, bias, limit int) {
	b.pick[2*lane], b.pick[2*lane+1] = byte(source+1), byte(source)
	b.mask[lane], b.bias[lane], b.limit[lane] = mask, uint16(bias), uint16(limit)
}

func (b *shapeBuilder) subtract(lane, operand int) {
	b.minus[2*lane], b.minus[2*lane+1] = byte(2*operand%16), byte(2*operand%16+1)
}

func (b *shapeBuilder) constant(lane, value int) { b.set(lane, 0, 0, -value, 0xffff) }

func (b *shapeBuilder) require(source int, mask uint16, least, most int) {
	b.set(b.free, source, mask, least, most-least)
	b.free++
}

func (b *shapeBuilder) equal(source int, mask uint16, value int) {
	b.require(source, mask, value, value)
}

// equalBytes checks two separate bytes in one lane.
func (b *shapeBuilder) equalBytes(high, low int, mask uint16, value int) {
	b.equal(high, mask, value)
	b.pick[2*(b.free-1)] = byte(low)
}

func (b *shapeBuilder) wholeIPv4(at, protocol int) {
	b.equalBytes(b.inFrame(at), b.inFrame(at+9), 0xffff, 0x4500|protocol)
	b.equal(b.inFrame(at+6), 0x3fff, 0)
}

// newShape describes a datagram after the given bytes of tags and of GRE header.
func newShape(room, tags, gre int, v6 bool) shape {
	b := shapeBuilder{new(shape), firstFree}
	for i := range b.minus {
		b.minus[i] = 0x80 // nothing
	}
	outerAt := packet.EthernetSize + tags
	ipAt, ipSize, etherType := outerAt, packet.IPv4Size, packet.TypeIPv4
	if gre > 0 {
		ipAt, b.inGRE = outerAt+packet.IPv4Size+gre, 1
	} else if v6 {
		ipSize, etherType = packet.IPv6Size, packet.TypeIPv6
	}
	udpAt := ipAt + ipSize
	if b.portAt = uintptr(udpAt + 2); udpAt+6 > 64 || v6 && udpAt+8 > 64 { // only IPv6 needs the checksum field
		b.window = 12
	}

	var e cqe
	size, stamp := int(unsafe.Offsetof(e.byteCnt)), int(unsafe.Offsetof(e.timestamp))
	b.equalBytes(int(unsafe.Offsetof(e.opOwn)), int(unsafe.Offsetof(e.valid)), 0xf000|sumsOK, cqeReceived<<12|sumsOK)
	b.equal(int(unsafe.Offsetof(e.tunnel)), cqeTunnelled<<8, int(b.inGRE)<<8)
	b.equal(size, 0xffff, 0)
	b.require(size+2, 0xffff, 0, min(room, maxVectorFrame))
	b.equal(b.inFrame(outerAt-2), 0xffff, etherType)
	if tags > 0 {
		b.equal(b.inFrame(outerAt-2-tags), 0xffff, packet.TypeVLAN)
	}
	if gre > 0 {
		b.wholeIPv4(outerAt, packet.ProtoGRE)
		b.equal(b.inFrame(outerAt+packet.IPv4Size), 0xffff, (gre-packet.GRESize)/4*packet.GREHasKey)
		b.equal(b.inFrame(outerAt+packet.IPv4Size+2), 0xffff, packet.TypeIPv4)
		b.set(laneOuterLen, b.inFrame(outerAt+2), 0xffff, udpAt-outerAt, 0)
		b.subtract(laneOuterLen, laneUDPLen)
		b.constant(laneEncap, int(packet.GRE))
	}
	if v6 {
		b.equalBytes(b.inFrame(ipAt), b.inFrame(ipAt+6), 0xf0ff, 0x6000|packet.ProtoUDP)
		b.require(b.inFrame(udpAt+6), 0xffff, 1, 0xffff) // it must have a checksum
		b.set(laneIPLen, b.inFrame(ipAt+4), 0xffff, 0, 0)
	} else {
		b.wholeIPv4(ipAt, packet.ProtoUDP)
		b.set(laneIPLen, b.inFrame(ipAt+2), 0xffff, ipSize, 0)
		b.dst4At = uintptr(ipAt + 16)
	}
	b.set(laneUDPLen, b.inFrame(udpAt+4), 0xffff, 0, 0xffff)
	b.subtract(laneIPLen, laneUDPLen)

	for i := range 4 {
		b.set(laneStamp+i, stamp+6-2*i, 0xffff, 0, 0xffff)
	}
	b.set(lanePayloadLen, b.inFrame(udpAt+4), 0xffff, packet.UDPSize, maxVectorFrame)
	b.set(laneTrailer, size+2, 0xffff, udpAt, maxVectorFrame)
	b.subtract(laneTrailer, lanePayloadLen)
	b.constant(lanePayloadAt, udpAt+packet.UDPSize)
	b.constant(laneIPAt, ipAt)
	b.constant(laneUDPAt, udpAt)
	return *b.shape
}

// shapes are the kinds of packet that the vector path takes.
type shapes struct{ plain, tagged, plain6, tagged6, gre, keyedGRE shape }

func newShapes(room int) *shapes {
	return &shapes{
		plain: newShape(room, 0, 0, false), tagged: newShape(room, packet.TagSize, 0, false),
		plain6: newShape(room, 0, 0, true), tagged6: newShape(room, packet.TagSize, 0, true),
		gre: newShape(room, 0, packet.GRESize, false), keyedGRE: newShape(room, 0, packet.GRESize+4, false),
	}
}

// guess may be wrong, which costs only time: a shape checks everything.
func (s *shapes) guess(e *cqe, f *[64]byte) *shape {
	switch {
	case e.tunnel&cqeTunnelled != 0 && f[34] != 0:
		return &s.keyedGRE
	case e.tunnel&cqeTunnelled != 0:
		return &s.gre
	case f[12] == packet.TypeIPv4>>8:
		return &s.plain
	case f[12] == packet.TypeIPv6>>8:
		return &s.plain6
	case f[16] == packet.TypeIPv6>>8:
		return &s.tagged6
	}
	return &s.tagged
}

// shortestRun is the fewest packets that repay setting up the vector path.
const shortestRun = 3

// take is quick with vector instructions, for as long as packets of one shape
// come in long enough runs.
func (s *shapes) take(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) (taken int) {
	for run := shortestRun; run >= shortestRun && taken < len(cqes); taken += run {
		kind := s.guess(&cqes[taken], mem.At[[64]byte](frames[taken]))
		var bytes uint32
		var anyFlows, allFlows classify.Shortcut
		run, bytes, anyFlows, allFlows = takeVector(kind, &cqes[taken], &frames[taken], &b.Descs[b.N], len(cqes)-taken,
			rules.Quick[kind.inGRE&1], unsafe.SliceData(rules.Dst4))
		addRun(b, run, uint64(bytes), anyFlows, allFlows)
	}
	return taken
}

// UsesVector reports whether the queue checks packets with vector instructions.
func (q *RX) UsesVector() bool { return q.shapes != nil }
