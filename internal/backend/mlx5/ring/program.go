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
// and takes the packet if no lane of y is above its limit. Then y | constants is
// its packet.Desc, but for the frame's address and the flow. So the checks use
// those two's lanes, and lanes where they leave 0.
type program struct {
	fixed pattern

	gather                 [8]uint32 // from the completion's second half
	pick, minus            [32]byte
	bias, limit, constants [16]uint16
	ipLenAt                uintptr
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

// Where takeVector has each word, in bytes. It fills the last four from the frame.
const (
	wordStamp  = 0 // and the next
	wordOpcode = 8
	wordSize   = 16

	wordUDPAgain = 12
	wordUDP      = 20 // length and checksum
	wordIPLen    = 24
	wordOuterLen = 28
)

// set gives a lane the big-endian field at an offset in the words, less bias, up to limit.
func (p *program) set(lane, at, bias, limit int) {
	p.pick[2*lane], p.pick[2*lane+1] = byte(at%16+1), byte(at%16)
	p.bias[lane], p.limit[lane] = uint16(bias), uint16(limit)
}

func newProgram(l layout, room int) (p program) {
	const (
		laneOpcode, laneChecksum = 0, 1
		laneIPLen, laneOuterLen  = lanePayloadAt, lanePayloadAt + 1
		laneSize, laneSizeHigh   = laneFlow, laneIPAt
	)
	for _, f := range l.fixedBytes() {
		p.fixed.set(f)
	}
	for at, s := range map[int]source{wordStamp: stampSource, wordStamp + 4: stampSource + 4, wordOpcode: opcodeSource, wordSize: sizeSource} {
		p.gather[at/4] = uint32(s-32) / 4
	}
	p.pick = [32]byte(bytes.Repeat([]byte{noByte}, len(p.pick)))
	p.minus, p.constants = p.pick, l.constants()
	for i := range 4 {
		p.set(laneStamp+i, wordStamp+6-2*i, 0, 0xffff)
	}
	p.set(lanePayloadLen, wordUDP, packet.UDPSize, maxVectorFrame)
	p.set(laneTrailer, wordSize+2, l.udpAt, maxVectorFrame)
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
		p.set(laneChecksum, wordUDPAgain+2, 1, 0xfffe)
	}
	p.set(laneSize, wordSize+2, 0, min(room, maxVectorFrame))
	p.set(laneSizeHigh, wordSize, 0, 0)
	p.set(laneOpcode, wordOpcode+2, cqeReceived<<4, 0x0f)
	p.pick[2*laneOpcode+1] = noByte
	return p
}
