package packet

import (
	"encoding/binary"
	"math/bits"

	"github.com/millrace-io/millrace/internal/wire/drop"
)

// Trust says which checksums of a frame need no check in software.
type Trust uint8

// The kinds of trust.
const (
	// TrustPlain: the card passed the IP and UDP checksums of a plain frame.
	TrustPlain Trust = 1 << iota
	// TrustInner: the card passed those of the packet inside the tunnel.
	TrustInner
	// TrustUnfinished: the sender may be this host's own kernel, which leaves
	// only the pseudo-header's sum in the field, for a card to finish.
	TrustUnfinished
	// TrustAll: check nothing.
	TrustAll
)

// VerifyTunnel checks the outer IP checksum, and GRE's or the outer UDP one. Whether
// a card's verdict covers them is unknown, so it is never taken.
func (h *Headers) VerifyTunnel(frame []byte, trust Trust) drop.Reason {
	if trust&TrustAll != 0 {
		return drop.None
	}
	outer := &h.Outer
	if !outer.headerSumHolds(frame) {
		return drop.BadIPChecksum
	}
	body, bad := frame[outer.Next:outer.End], drop.BadGREChecksum
	if outer.Protocol == ProtoUDP {
		bad = drop.BadUDPChecksum
		// A tunnel may leave its checksum out on IPv6 too (RFC 6935).
		if be.Uint16(body[6:]) == 0 || Fold(Sum(body, outer.pseudoSum(frame, len(body)))) == 0xffff ||
			trust&TrustUnfinished != 0 && outer.unfinished(frame) {
			return drop.None
		}
	} else if be.Uint16(body)&GREHasChecksum == 0 || Fold(Sum(body, 0)) == 0xffff {
		return drop.None
	}
	// The kernel writes the outer checksum that will hold once the inner one is finished.
	if trust&TrustUnfinished != 0 && h.Inner.unfinished(frame) {
		return drop.None
	}
	return bad
}

// VerifyDatagram checks the IP and UDP checksums of the datagram that Parse found.
func (h *Headers) VerifyDatagram(frame []byte, trust Trust) drop.Reason {
	if trust&TrustAll != 0 {
		return drop.None
	}
	ip := &h.Inner
	udp := frame[ip.Next:][:UDPSize+h.PayloadLen]
	field := be.Uint16(udp[6:])
	if field == 0 && ip.V6 {
		return drop.BadUDPChecksum // optional only on IPv4, whatever a card says
	}
	byCard := TrustPlain
	if h.Encap != Plain {
		byCard = TrustInner
	}
	// A card may sum to the end of the IP packet rather than of the datagram.
	if trust&byCard != 0 && ip.Next+len(udp) == ip.End {
		return drop.None
	}
	if !ip.headerSumHolds(frame) {
		return drop.BadIPChecksum
	}
	if field == 0 || Fold(Sum(udp, ip.pseudoSum(frame, len(udp)))) == 0xffff ||
		trust&TrustUnfinished != 0 && ip.unfinished(frame) {
		return drop.None
	}
	return drop.BadUDPChecksum
}

func (ip *IP) headerSumHolds(frame []byte) bool {
	return ip.V6 || Fold(Sum(frame[ip.At:ip.Next], 0)) == 0xffff
}

// unfinished reports whether a UDP or TCP checksum is only the pseudo-header's sum.
func (ip *IP) unfinished(frame []byte) bool {
	const tcpSize, tcpChecksumAt = 20, 16
	switch {
	case ip.Protocol == ProtoUDP && ip.holds(frame, UDPSize) == drop.None:
		udp := frame[ip.Next:]
		return be.Uint16(udp[6:]) == Fold(ip.pseudoSum(frame, int(be.Uint16(udp[4:]))))
	case ip.Protocol == protoTCP && ip.holds(frame, tcpSize) == drop.None:
		return be.Uint16(frame[ip.Next+tcpChecksumAt:]) == Fold(ip.pseudoSum(frame, ip.End-ip.Next))
	}
	return false
}

func (ip *IP) pseudoSum(frame []byte, length int) uint64 {
	sum := SumOf(uint16(ip.Protocol)) + SumOf(uint16(length))
	if ip.V6 {
		return Sum(frame[ip.finalDst:][:16], Sum(frame[ip.At+8:][:16], sum))
	}
	return Sum(frame[ip.At+12:][:8], sum)
}

// Sum adds b, which must start on an even offset of the checksummed data, to a
// running ones' complement sum. It adds little-endian words, which gives the
// same sum with its bytes swapped (RFC 1071); Fold swaps them back.
func Sum(b []byte, sum uint64) uint64 {
	if whole := len(b) &^ 63; hasVector && whole >= 128 {
		b, sum = b[whole:], sum>>32+sum&0xffffffff+sumVector(b[:whole])
	}
	return sumInGo(b, sum)
}

func sumInGo(b []byte, sum uint64) uint64 {
	le := binary.LittleEndian
	var carry uint64
	for ; len(b) >= 32; b = b[32:] {
		sum, carry = bits.Add64(sum, le.Uint64(b), 0)
		sum, carry = bits.Add64(sum, le.Uint64(b[8:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[16:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[24:]), carry)
		sum, carry = bits.Add64(sum, 0, carry)
		sum += carry
	}
	sum = sum>>32 + sum&0xffffffff
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(le.Uint32(b))
	}
	if len(b) >= 2 {
		sum += uint64(le.Uint16(b))
		b = b[2:]
	}
	if len(b) == 1 {
		sum += uint64(b[0])
	}
	return sum
}

// SumOf returns what a 16-bit field adds to a running sum.
func SumOf(field uint16) uint64 { return uint64(bits.ReverseBytes16(field)) }

// Fold reduces a running sum to 16 bits, not yet inverted.
func Fold(sum uint64) uint16 {
	half := uint32((sum + bits.RotateLeft64(sum, 32)) >> 32)
	return bits.ReverseBytes16(uint16((half + bits.RotateLeft32(half, 16)) >> 16))
}
