package packet

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// Header sizes, without options.
const (
	EthernetSize = 14
	TagSize      = 4
	IPv4Size     = 20
	IPv6Size     = 40
	UDPSize      = 8
	GRESize      = 4
)

// EtherTypes, which are also GRE's protocol numbers.
const (
	TypeIPv4      = 0x0800
	TypeIPv6      = 0x86dd
	TypeVLAN      = 0x8100
	TypeQinQ      = 0x88a8
	typeOldQinQ   = 0x9100
	TypeEthernet  = 0x6558
	TypeERSPAN    = 0x88be // types I and II
	TypeERSPANIII = 0x22eb
)

// IP protocols.
const (
	ProtoHopByHop    = 0
	protoTCP         = 6
	ProtoUDP         = 17
	ProtoRouting     = 43
	ProtoFragment    = 44
	ProtoGRE         = 47
	protoAuth        = 51
	ProtoDestination = 60
)

// maxHeaders bounds the work on one frame, and keeps offsets within a Desc.
const maxHeaders = 8192

// An IP locates an IP packet in a frame.
type IP struct {
	At       int // 0 if there is none
	Next     int // what follows the header and its extensions
	End      int // may lie beyond a truncated frame
	finalDst int // the address that checksums cover
	Protocol uint8
	V6       bool
}

// Src returns the packet's source.
func (ip *IP) Src(frame []byte) netip.Addr { return ip.addr(frame, 0) }

// Dst returns the packet's destination.
func (ip *IP) Dst(frame []byte) netip.Addr { return ip.addr(frame, 1) }

func (ip *IP) addr(frame []byte, side int) netip.Addr {
	if ip.V6 {
		return netip.AddrFrom16([16]byte(frame[ip.At+8+16*side:]))
	}
	return netip.AddrFrom4([4]byte(frame[ip.At+12+4*side:]))
}

// Headers is what Parse found in a frame.
type Headers struct {
	VLAN  uint16 // the first tag's ID
	Outer IP

	// These are set once the tunnel's own headers prove sound.
	Tunnel          flow.Tunnel
	Encap           Encap
	Key             uint32 // the GRE key, ERSPAN session or VNI
	HasKey          bool
	CarriedAt       int
	CarriesEthernet bool
	OuterPort       uint16 // of a tunnel over UDP
	Critical        bool   // Geneve has options that an endpoint must understand
	Labelled        bool   // the carried frame has MPLS labels or a vendor's tag

	Inner      IP // the datagram's IP packet; in a plain frame, the same as Outer
	PayloadLen int
}

// Parse finds the UDP datagram in an Ethernet frame, or says why there is
// none. It looks at no checksum, and leaves tunnels over UDP to Open.
func (h *Headers) Parse(frame []byte) drop.Reason {
	*h = Headers{}
	etherType, at := skipEthernet(frame, 0)
	h.VLAN = FirstVLAN(frame)
	if r := h.Outer.parse(frame, at, etherType); r != drop.None {
		return r
	}
	if h.Outer.Protocol != ProtoUDP {
		return h.parseIPTunnel(frame)
	}
	h.Inner = h.Outer
	return h.parseUDP(frame)
}

// skipEthernet returns the type and offset of what follows an Ethernet header
// and its tags. The offset is -1 if the frame ends first.
func skipEthernet(frame []byte, at int) (etherType uint16, next int) {
	for next = at + EthernetSize; next <= len(frame); next += TagSize {
		etherType = be.Uint16(frame[next-2:])
		if !isTag(etherType) {
			return etherType, next
		}
	}
	return 0, -1
}

func isTag(etherType uint16) bool {
	return etherType == TypeVLAN || etherType == TypeQinQ || etherType == typeOldQinQ
}

// FirstVLAN returns the ID in a frame's first tag, or 0.
func FirstVLAN(frame []byte) uint16 {
	if len(frame) < EthernetSize+TagSize || !isTag(be.Uint16(frame[EthernetSize-2:])) {
		return 0
	}
	return be.Uint16(frame[EthernetSize:]) & 0xfff
}

func (ip *IP) parse(frame []byte, at int, etherType uint16) drop.Reason {
	switch {
	case at < 0:
		return drop.Truncated
	case at > maxHeaders:
		return drop.Malformed
	case etherType == TypeIPv4:
		return ip.parse4(frame, at)
	case etherType == TypeIPv6:
		return ip.parse6(frame, at)
	}
	return drop.NotUDP
}

func (ip *IP) parse4(frame []byte, at int) drop.Reason {
	b := frame[at:]
	if len(b) < IPv4Size {
		return drop.Truncated
	}
	size, total := int(b[0]&0xf)*4, int(be.Uint16(b[2:]))
	if b[0]>>4 != 4 || size < IPv4Size || total < size {
		return drop.Malformed
	}
	ip.At, ip.Next, ip.End, ip.finalDst, ip.Protocol = at, at+size, at+total, at+16, b[9]
	if be.Uint16(b[6:])&0x3fff != 0 {
		return drop.Fragment
	}
	return drop.None
}

func (ip *IP) parse6(frame []byte, at int) drop.Reason {
	b := frame[at:]
	if len(b) < IPv6Size {
		return drop.Truncated
	}
	if b[0]>>4 != 6 {
		return drop.Malformed
	}
	ip.At, ip.Next, ip.End = at, at+IPv6Size, at+IPv6Size+int(be.Uint16(b[4:]))
	ip.finalDst, ip.Protocol, ip.V6 = at+24, b[6], true
	for {
		switch ip.Protocol {
		case ProtoHopByHop, ProtoRouting, ProtoFragment, protoAuth, ProtoDestination:
			if r := ip.skipExtension(frame); r != drop.None {
				return r
			}
		default:
			return drop.None
		}
	}
}

func (ip *IP) skipExtension(frame []byte) drop.Reason {
	if r := ip.holds(frame, 8); r != drop.None {
		return r
	}
	b := frame[ip.Next:]
	size := (int(b[1]) + 1) * 8
	switch ip.Protocol {
	case protoAuth:
		size = (int(b[1]) + 2) * 4
	case ProtoFragment:
		// Offset 0 with no more to come is a whole packet (RFC 6946).
		if size = 8; be.Uint16(b[2:])&0xfff9 != 0 {
			return drop.Fragment
		}
	}
	if r := ip.holds(frame, size); r != drop.None {
		return r
	}
	if segmentsLeft := b[3]; ip.Protocol == ProtoRouting && segmentsLeft != 0 && size >= 24 {
		switch routingType := b[2]; routingType {
		case 0, 2:
			ip.finalDst = ip.Next + size - 16
		case 4: // segment routing lists its addresses backwards
			ip.finalDst = ip.Next + 8
		}
	}
	ip.Protocol, ip.Next = b[0], ip.Next+size
	return drop.None
}

// holds checks that a header of n bytes is there at ip.Next.
func (ip *IP) holds(frame []byte, n int) drop.Reason {
	switch end := ip.Next + n; {
	case end > ip.End || end > maxHeaders:
		return drop.Malformed
	case end > len(frame):
		return drop.Truncated
	}
	return drop.None
}

func (h *Headers) parseUDP(frame []byte) drop.Reason {
	ip := &h.Inner
	if ip.Protocol != ProtoUDP {
		return drop.NotUDP
	}
	if r := ip.holds(frame, UDPSize); r != drop.None {
		return r
	}
	length := int(be.Uint16(frame[ip.Next+4:]))
	if length < UDPSize || ip.Next+length > ip.End {
		return drop.Malformed
	}
	if ip.End > len(frame) {
		return drop.Truncated
	}
	h.PayloadLen = length - UDPSize
	return drop.None
}

// DstPort returns the destination port of the datagram that Parse found.
func (h *Headers) DstPort(frame []byte) uint16 { return be.Uint16(frame[h.Inner.Next+2:]) }

// ClaimedPort returns the destination port of a tunnelled datagram that Parse
// refused, if the frame shows it. Of fragments, only the first does.
func (h *Headers) ClaimedPort(frame []byte) (port uint16, ok bool) {
	const fragmentHeaderSize = 8
	ip := &h.Inner
	if h.Encap == Plain || ip.At == 0 {
		return 0, false
	}
	udpAt, protocol := ip.Next, ip.Protocol
	var offset uint16
	if !ip.V6 {
		offset = be.Uint16(frame[ip.At+6:]) & 0x1fff
	} else if protocol == ProtoFragment && udpAt+fragmentHeaderSize <= len(frame) {
		protocol = frame[udpAt]
		offset = be.Uint16(frame[udpAt+2:]) >> 3
		udpAt += fragmentHeaderSize
	}
	if protocol != ProtoUDP || offset != 0 || udpAt+4 > len(frame) {
		return 0, false
	}
	return be.Uint16(frame[udpAt+2:]), true
}
