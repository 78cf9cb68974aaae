package packet

// EtherTypes of what a switch may have put before the IP header of a frame that it mirrors.
const (
	typeMPLS          = 0x8847
	typeMPLSMulticast = 0x8848
	typeVNTag         = 0x8926
	typeCiscoTimeTag  = 0x8988
)

// The sizes of the vendors' tags, with their EtherTypes.
const (
	vnTagSize        = 6
	ciscoTimeTagSize = 8
)

// skipMirrored is skipEthernet for a frame in a tunnel. It also steps over MPLS
// labels and vendors' tags, and reports whether there were any.
func skipMirrored(frame []byte, at int) (etherType uint16, next int, labelled bool) {
	for next = at + EthernetSize; next <= len(frame); {
		switch etherType = be.Uint16(frame[next-2:]); etherType {
		case TypeVLAN, TypeQinQ, typeOldQinQ:
			next += TagSize
			continue
		case typeVNTag:
			next += vnTagSize
		case typeCiscoTimeTag:
			next += ciscoTimeTagSize
		case typeMPLS, typeMPLSMulticast:
			next = skipLabels(frame, next)
			if next >= len(frame) {
				return 0, -1, true
			}
			// Only the first four bits tell what labels carry (RFC 4385). With 0, it
			// is a pseudowire's control word and then another Ethernet frame.
			const controlWordSize = 4
			if frame[next]>>4 != 0 {
				return TypeOfIP(frame[next:]), next, true
			}
			next += controlWordSize + EthernetSize
		default:
			return etherType, next, labelled
		}
		labelled = true
	}
	return 0, -1, labelled
}

// skipLabels returns the offset that follows a stack of MPLS labels, or the frame's end.
func skipLabels(frame []byte, at int) int {
	const labelSize, bottomOfStack = 4, 0x100
	for ; at+labelSize <= len(frame); at += labelSize {
		if be.Uint32(frame[at:])&bottomOfStack != 0 {
			return at + labelSize
		}
	}
	return len(frame)
}
