package ring

import (
	"bytes"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A program has takeVector check and describe a packet. AVX2 cannot pick bytes
// from afar, so fixed bytes are compared where they lie, and the fields that vary
// are first gathered as eight 32-bit words. From those it works out
//
//	x := shuffle(words, pick)
//	y := x - shuffle(x, minus) - bias
//
// and takes the packet if no lane of y is above its limit. Then y is its
// packet.Desc, but for the frame's address and a tunnel's Encap. So the checks
// use those two's lanes, and one that is always 0.
type program struct {
	fixed pattern

	pick, minus        [32]byte
	bias, limit, encap [16]uint16
	ipLenAt            uintptr
}

// A pattern is the bits that a packet must have in windows of 32 bytes: the first
// half of its completion, and then its frame from the EtherType on.
type pattern struct{ want, mask [4 * windowSize]byte }

const (
	windowSize  = 32
	firstWindow = packet.EthernetSize - 2 // where it starts in the frame
)

func (p *pattern) set(f fixedByte) {
	at := int(f.at)
	if f.at >= CQESize {
		at = windowSize + int(f.at-inFrame(firstWindow))
	}
	p.want[at], p.mask[at] = f.value, f.mask
}

// Where takeVector has each word, in bytes. It fills both halves with the 16 bytes
// of the completion at wordsAt, and then blends in words of the frame.
const (
	wordsAt = int(sizeSource) - wordSize //nolint:unused // the assembly uses it

	wordChecksum = 0 // UDP's length and checksum
	wordSize     = 4
	wordStamp    = 8 // and the next

	wordIPLen     = 16
	wordSizeAgain = 20
	wordUDP       = 24
	wordOuterLen  = 28
)

// setConstant gives a lane the same value in every packet.
func (p *program) setConstant(lane int, value uint16) {
	p.bias[lane], p.limit[lane] = -value, 0xffff
}

// set gives a lane the big-endian field at an offset in the words, less bias, up to limit.
func (p *program) set(lane, at, bias, limit int) {
	p.pick[2*lane], p.pick[2*lane+1] = byte(at%16+1), byte(at%16)
	p.bias[lane], p.limit[lane] = uint16(bias), uint16(limit)
}

func newProgram(l layout, room int) (p program) {
	const (
		laneSize, laneSizeHigh, laneChecksum = 0, 1, 2
		laneIPLen, laneOuterLen              = lanePayloadAt + 1, laneEncap
	)
	for _, f := range l.fixedBytes() {
		p.fixed.set(f)
	}
	p.pick = [32]byte(bytes.Repeat([]byte{noByte}, len(p.pick)))
	p.minus = p.pick
	p.setConstant(lanePayloadAt, uint16(l.udpAt+packet.UDPSize))
	p.setConstant(laneIPAt, uint16(l.ipAt))
	p.setConstant(laneUDPAt, uint16(l.udpAt))
	p.setConstant(laneFlow, 0)
	p.encap[laneEncap] = uint16(l.encap())
	for i := range 4 {
		p.set(laneStamp+i, wordStamp+6-2*i, 0, 0xffff)
	}
	p.set(lanePayloadLen, wordUDP, packet.UDPSize, maxVectorFrame)
	p.set(laneTrailer, wordSizeAgain+2, l.udpAt, maxVectorFrame)
	subtract(p.minus[:], laneTrailer, lanePayloadLen)

	ipLenAt, excess := l.ipLength()
	p.ipLenAt = uintptr(ipLenAt)
	p.set(laneIPLen, wordIPLen, excess, 0)
	subtract(p.minus[:], laneIPLen, lanePayloadLen)
	if l.tunnelled() {
		p.set(laneOuterLen, wordOuterLen, l.udpAt-l.outerAt, 0)
		subtract(p.minus[:], laneOuterLen, lanePayloadLen)
	}
	if l.v6 { // it must have a checksum
		p.set(laneChecksum, wordChecksum+2, 1, 0xfffe)
	}
	p.set(laneSize, wordSize+2, 0, min(room, maxVectorFrame))
	p.set(laneSizeHigh, wordSize, 0, 0)
	return p
}
