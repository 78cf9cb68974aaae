package softnic

import "math/bits"

// sum returns the ones' complement sum of a seed and the big-endian words of b.
func sum(seed uint16, b []byte) uint16 {
	total, carry := uint64(seed), uint64(0)
	for ; len(b) >= 8; b = b[8:] {
		total, carry = bits.Add64(total, be.Uint64(b), carry)
	}
	total = total>>32 + total&0xffffffff + carry
	for ; len(b) >= 2; b = b[2:] {
		total += uint64(be.Uint16(b))
	}
	if len(b) == 1 {
		total += uint64(b[0]) << 8
	}
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}

// datagram returns the layer's UDP datagram, if it is whole and fills its packet.
func (l *layer) datagram(frame []byte) []byte {
	if !l.hasUDP || l.fragment || l.routed || l.end > len(frame) || l.end < l.next+udpSize || int(be.Uint16(frame[l.next+4:])) != l.end-l.next {
		return nil
	}
	return frame[l.next:l.end]
}

func (l *layer) pseudoSum(frame, udp []byte) uint16 {
	seed := sum(protocolUDP, udp[4:6])
	if l.version == 6 {
		return sum(seed, frame[l.at+8:l.at+40])
	}
	return sum(seed, frame[l.at+12:l.at+20])
}

// verify sets the layers' verdicts. Whether a card passes a UDP checksum of 0
// over IPv6, or looks at a tunnel's outer checksums, is not documented. This one
// does what is worst for a driver that trusts it: it passes, and does not look.
func (p *parsed) verify(frame []byte) {
	for i := range p.layers {
		l := &p.layers[i]
		if l.version == 0 || l.next > len(frame) {
			return
		}
		l.l3OK = l.version == 6 || sum(0, frame[l.at:l.next]) == 0xffff
		if udp := l.datagram(frame); udp != nil {
			l.l4OK = be.Uint16(udp[6:]) == 0 || sum(l.pseudoSum(frame, udp), udp) == 0xffff
		}
	}
}

// The checksum flags of a send entry.
const (
	sumInnerL3, sumInnerL4 = 0x10, 0x20
	sumL3, sumL4           = 0x40, 0x80
)

var everyParser Config

// offload writes the checksums that flags ask for.
func (c *Card) offload(frame []byte, flags uint8) {
	var p parsed
	p.parse(frame, &everyParser)
	for depth, wanted := range [2]uint8{flags, flags << 2} {
		l := &p.layers[depth]
		if wanted&sumL3 != 0 && l.version == 4 && l.next <= len(frame) {
			be.PutUint16(frame[l.at+10:], 0)
			be.PutUint16(frame[l.at+10:], ^sum(0, frame[l.at:l.next]))
		}
		if wanted&sumL4 == 0 {
			continue
		}
		udp := l.datagram(frame)
		if udp == nil || be.Uint16(udp[6:]) != l.pseudoSum(frame, udp) {
			c.fault("an offloaded checksum needs a whole UDP datagram that holds the sum of its pseudo-header")
			continue
		}
		checksum := ^sum(0, udp)
		if checksum == 0 {
			checksum = 0xffff
		}
		be.PutUint16(udp[6:], checksum)
	}
}
