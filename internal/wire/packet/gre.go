package packet

import "github.com/millrace-io/millrace/internal/wire/drop"

// Bits of a GRE header's first word (RFC 2784, RFC 2890).
const (
	GREHasChecksum = 0x8000
	GREHasKey      = 0x2000
	GREHasSequence = 0x1000
	GREUnsupported = 0x4007 // source routing, or a version other than 0
)

const (
	greFieldSize      = 4
	erspanSessionBits = 10
)

// greHeader reads the part that GRE and ERSPAN share.
func greHeader(b []byte) (h TunnelHeader, r drop.Reason) {
	if len(b) < GRESize {
		return h, drop.Malformed
	}
	flags := be.Uint16(b)
	if flags&GREUnsupported != 0 {
		return h, drop.NotUDP
	}
	keyAt := GRESize + fieldSize(flags, GREHasChecksum)
	h.Size = keyAt + fieldSize(flags, GREHasKey) + fieldSize(flags, GREHasSequence)
	if int(h.Size) > len(b) {
		return h, drop.Malformed
	}
	h.Carries = be.Uint16(b[2:])
	h.HasChecksum = flags&GREHasChecksum != 0
	if flags&GREHasKey != 0 {
		h.Key, h.HasKey = be.Uint32(b[keyAt:]), true
	}
	return h, drop.None
}

func fieldSize(flags, flag uint16) uint16 {
	if flags&flag != 0 {
		return greFieldSize
	}
	return 0
}

func parseGRE(b []byte) (TunnelHeader, drop.Reason) {
	h, r := greHeader(b)
	switch h.Carries {
	case TypeERSPAN, TypeERSPANIII:
		return h, drop.NotUDP
	case TypeEthernet:
		h.Encap = GREEthernet
	default:
		h.Encap = GRE
	}
	return h, r
}

func writeGRE(b []byte, h TunnelHeader) int {
	var flags uint16
	size := GRESize
	if h.HasChecksum {
		flags |= GREHasChecksum
		be.PutUint32(b[size:], 0)
		size += greFieldSize
	}
	if h.HasKey {
		flags |= GREHasKey
		be.PutUint32(b[size:], h.Key)
		size += greFieldSize
	}
	be.PutUint16(b, flags)
	be.PutUint16(b[2:], h.Carries)
	return size
}

// parseERSPAN follows draft-foschiano-erspan. Types I and II share a protocol
// number; only II has a sequence number, and a header of its own.
func parseERSPAN(b []byte) (TunnelHeader, drop.Reason) {
	const frameTypeEthernet, frameTypeIP = 0, 2
	gre, r := greHeader(b)
	if r != drop.None {
		return gre, r
	}
	own := b[gre.Size:]
	size, frameType := 0, byte(frameTypeEthernet)
	switch {
	case gre.Carries == TypeERSPANIII:
		size = 12
		if len(own) >= size {
			frameType = own[10] >> 2 & 0x1f
			size += 8 * int(own[11]&1) // the optional platform subheader
		}
	case gre.Carries != TypeERSPAN:
		return gre, drop.NotUDP
	case be.Uint16(b)&GREHasSequence != 0:
		size = 8
	}
	if size > len(own) {
		return gre, drop.Malformed
	}
	h := TunnelHeader{Encap: ERSPAN, Size: gre.Size + uint16(size), HasChecksum: gre.HasChecksum}
	if size > 0 {
		h.Key, h.HasKey = uint32(be.Uint16(own[2:])%(1<<erspanSessionBits)), true
	}
	switch frameType {
	case frameTypeEthernet:
		h.Carries = TypeEthernet
	case frameTypeIP:
		h.Carries = TypeOfIP(own[size:])
	}
	return h, drop.None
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
