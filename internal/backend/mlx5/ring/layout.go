package ring

import (
	"unsafe"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A layout says where one kind of datagram has its headers. The vector programs
// are built from it.
type layout struct {
	tags, gre int // the bytes of those headers
	v6        bool

	overlay  flow.Tunnel // VXLAN or Geneve, with no options, or NoTunnel
	ethernet bool        // inside the overlay

	outerAt, ipAt, udpAt int // outerAt is ipAt, but in a tunnel
}

func newLayout(tags, gre int, v6 bool) layout {
	l := layout{tags: tags, gre: gre, v6: v6, outerAt: packet.EthernetSize + tags}
	if l.ipAt = l.outerAt; gre > 0 {
		l.ipAt += packet.IPv4Size + gre
	}
	if l.udpAt = l.ipAt + packet.IPv4Size; v6 {
		l.udpAt = l.ipAt + packet.IPv6Size
	}
	return l
}

// newOverlayLayout is for IPv4 in a tunnel over UDP and IPv4, with no tags.
func newOverlayLayout(overlay flow.Tunnel, ethernet bool) layout {
	l := layout{overlay: overlay, ethernet: ethernet, outerAt: plainIPAt, ipAt: overlayAt + packet.OverlaySize}
	if ethernet {
		l.ipAt += packet.EthernetSize
	}
	l.udpAt = l.ipAt + packet.IPv4Size
	return l
}

const (
	greKeySize  = 4
	overlayAt   = plainPayloadAt
	vxlanHasVNI = 0x0800
)

func (l layout) tunnelled() bool { return l.outerAt != l.ipAt }

// fields returns the layout in the classifier's terms.
func (l layout) fields() classify.Layout {
	f := classify.Layout{V6: l.v6, OuterAt: uint8(l.outerAt), IPAt: uint8(l.ipAt), UDPAt: uint8(l.udpAt)}
	if l.tags > 0 {
		f.VLANAt = packet.EthernetSize
	}
	if l.gre > 0 {
		f.Tunnel = flow.GRE
	}
	if l.gre > packet.GRESize {
		f.KeyAt = uint8(l.ipAt - greKeySize)
	}
	if l.overlay != flow.NoTunnel {
		f.Tunnel = l.overlay
		f.KeyAt = overlayAt + packet.VNIAt
	}
	return f
}

// ipLength locates the IP header's length, and says how much more than UDP's it is.
func (l layout) ipLength() (at, excess int) {
	if l.v6 {
		return l.ipAt + 4, 0
	}
	return l.ipAt + 2, packet.IPv4Size
}

// A source is an offset in a completion that is followed by its frame.
type source int

const (
	tunnelSource = source(unsafe.Offsetof(cqe{}.tunnel))
	validSource  = source(unsafe.Offsetof(cqe{}.valid))
	sizeSource   = source(unsafe.Offsetof(cqe{}.byteCnt))
)

func inFrame(at int) source { return source(CQESize + at) }

// A fixedByte has the same value, under its mask, in every packet of a layout.
type fixedByte struct {
	at          source
	mask, value uint8
}

// fixedBytes leaves out the completion's opcode and size.
func (l layout) fixedBytes() []fixedByte {
	tunnel := fixedByte{tunnelSource, cqeTunnelled, 0}
	if l.tunnelled() {
		tunnel.value = cqeTunnelled
	}
	fixed := []fixedByte{{validSource, sumsOK, sumsOK}, tunnel}
	field := func(at int, mask, value uint16) {
		fixed = append(fixed, fixedByte{inFrame(at), uint8(mask >> 8), uint8(value >> 8)}, fixedByte{inFrame(at + 1), uint8(mask), uint8(value)})
	}
	wholeIPv4 := func(at int, protocol uint8) {
		fixed = append(fixed, fixedByte{inFrame(at), 0xff, 0x45}, fixedByte{inFrame(at + 9), 0xff, protocol})
		field(at+6, 0x3fff, 0)
	}
	if l.tags > 0 {
		field(l.outerAt-l.tags-2, 0xffff, packet.TypeVLAN)
	}
	if l.v6 {
		field(l.outerAt-2, 0xffff, packet.TypeIPv6)
		return append(fixed, fixedByte{inFrame(l.ipAt), 0xf0, 0x60}, fixedByte{inFrame(l.ipAt + 6), 0xff, packet.ProtoUDP})
	}
	field(l.outerAt-2, 0xffff, packet.TypeIPv4)
	if l.gre > 0 {
		wholeIPv4(l.outerAt, packet.ProtoGRE)
		field(l.outerAt+packet.IPv4Size, 0xffff, uint16((l.gre-packet.GRESize)/4*packet.GREHasKey))
		field(l.outerAt+packet.IPv4Size+2, 0xffff, packet.TypeIPv4)
	}
	if l.overlay != flow.NoTunnel {
		wholeIPv4(l.outerAt, packet.ProtoUDP)
		field(plainUDPAt+6, 0xffff, 0) // no checksum, which the card's word would not cover
	}
	if l.ethernet {
		field(l.ipAt-2, 0xffff, packet.TypeIPv4)
	}
	switch {
	case l.overlay == flow.VXLAN:
		field(overlayAt, 0xffff, vxlanHasVNI)
	case l.overlay == flow.Geneve && l.ethernet:
		field(overlayAt, 0xffff, 0)
		field(overlayAt+2, 0xffff, packet.TypeEthernet)
	case l.overlay == flow.Geneve:
		field(overlayAt, 0xffff, 0)
		field(overlayAt+2, 0xffff, packet.TypeIPv4)
	}
	wholeIPv4(l.ipAt, packet.ProtoUDP)
	return fixed
}

// A packet.Desc, in lanes of 16 bits. A shuffle stays within a group of eight, so
// lanes that subtract lie in their operand's group.
const (
	laneStamp      = 4
	lanePayloadAt  = 8
	lanePayloadLen = 10
	laneTrailer    = 11
	laneIPAt       = 12
	laneUDPAt      = 13
	laneFlow       = 14
	laneEncap      = 15
)

func (l layout) encap() packet.Encap {
	switch {
	case l.gre > 0:
		return packet.GRE
	case l.overlay == flow.VXLAN:
		return packet.VXLAN
	case l.overlay == flow.Geneve:
		return packet.Geneve
	}
	return packet.Plain
}

const (
	// maxVectorFrame keeps sums of lengths from wrapping a lane.
	maxVectorFrame = 0x3fff
	// noByte makes a shuffle give 0.
	noByte = 0x80
)

// subtract has a shuffle bring operand to lane.
func subtract(minus []byte, lane, operand int) {
	minus[2*lane], minus[2*lane+1] = byte(2*operand%16), byte(2*operand%16+1)
}
