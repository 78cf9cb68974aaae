package packet

import "github.com/millrace-io/millrace/internal/wire/drop"

// Bits of a GRE header's first word (RFC 2784, RFC 2890).
const (
	GREHasChecksum = 0x8000
	GREHasKey      = 0x2000
	GREHasSequence = 0x1000
	GREUnsupported = 0x4007 // source routing, or a version other than 0
)

const erspanSessionMask = 0x3ff

// parseGRE reads the tunnel's headers, and returns the type of what it carries.
func (h *Headers) parseGRE(frame []byte) (etherType uint16, r drop.Reason) {
	at := h.Outer.Next
	if at+GRESize > len(frame) {
		return 0, drop.Malformed
	}
	flags, protocol := be.Uint16(frame[at:]), be.Uint16(frame[at+2:])
	if flags&GREUnsupported != 0 {
		return 0, drop.NotUDP
	}
	keyAt := at + GRESize + fieldSize(flags, GREHasChecksum)
	at = keyAt + fieldSize(flags, GREHasKey) + fieldSize(flags, GREHasSequence)
	if at > len(frame) {
		return 0, drop.Malformed
	}
	if protocol == TypeERSPAN || protocol == TypeERSPANIII {
		return h.parseERSPAN(frame, at, flags, protocol)
	}
	if flags&GREHasKey != 0 {
		h.Key, h.HasKey = be.Uint32(frame[keyAt:]), true
	}
	h.Encap, h.CarriedAt = GRE, at
	if protocol == TypeEthernet {
		h.Encap, h.CarriesEthernet = GREEthernet, true
	}
	return protocol, drop.None
}

func fieldSize(flags, flag uint16) int {
	if flags&flag != 0 {
		return 4
	}
	return 0
}

// parseERSPAN follows draft-foschiano-erspan. Types I and II share a protocol
// number; only II has a sequence number, and a header of its own.
func (h *Headers) parseERSPAN(frame []byte, at int, flags, protocol uint16) (etherType uint16, r drop.Reason) {
	const frameTypeEthernet, frameTypeIP = 0, 2
	b, size, frameType := frame[at:], 0, byte(frameTypeEthernet)
	if protocol == TypeERSPANIII {
		if size = 12; len(b) >= size {
			frameType = b[10] >> 2 & 0x1f
			size += 8 * int(b[11]&1) // the optional platform subheader
		}
	} else if flags&GREHasSequence != 0 {
		size = 8
	}
	if size > len(b) {
		return 0, drop.Malformed
	}
	if size > 0 {
		h.Key, h.HasKey = uint32(be.Uint16(b[2:])&erspanSessionMask), true
	}
	h.Encap, h.CarriedAt, h.CarriesEthernet = ERSPAN, at+size, frameType == frameTypeEthernet
	if frameType == frameTypeIP {
		return TypeOfIP(b[size:]), drop.None
	}
	return 0, drop.None
}

// TypeOfIP returns the EtherType for a bare IP packet, or 0 if b is not one.
func TypeOfIP(b []byte) uint16 {
	switch {
	case len(b) > 0 && b[0]>>4 == 4:
		return TypeIPv4
	case len(b) > 0 && b[0]>>4 == 6:
		return TypeIPv6
	}
	return 0
}
