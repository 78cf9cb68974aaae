package packet

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// A Tunnel is all that the wire format says about one kind of tunnel.
type Tunnel struct {
	// Protocol is that of the outer IP header. If it is UDP, the tunnel's
	// header follows UDP's, and only a rule can tell that it is there.
	Protocol uint8

	// KeyBits is the width of what a rule's key= matches.
	KeyBits int

	// Parse reads the header at the start of b. It gives drop.NotUDP if that is
	// not of this kind, and the next row with the same protocol is then tried.
	Parse func(b []byte) (TunnelHeader, drop.Reason)

	// Write puts a header at the start of b, with 0 for any checksum, and returns
	// its size. It is nil for a tunnel that is only ever received.
	Write func(b []byte, h TunnelHeader) int
}

// Tunnels has a row for each kind that a rule can name. That of NoTunnel is empty.
var Tunnels = [...]Tunnel{
	flow.GRE:    {Protocol: ProtoGRE, KeyBits: 32, Parse: parseGRE, Write: writeGRE},
	flow.ERSPAN: {Protocol: ProtoGRE, KeyBits: erspanSessionBits, Parse: parseERSPAN},
	flow.VXLAN:  {Protocol: ProtoUDP, KeyBits: vniBits, Parse: parseVXLAN, Write: writeVXLAN},
	flow.Geneve: {Protocol: ProtoUDP, KeyBits: vniBits, Parse: parseGeneve, Write: writeGeneve},
}

// A TunnelHeader is what lies between the outer headers and what they carry.
type TunnelHeader struct {
	Key         uint32
	Size        uint16 // Write ignores this and Encap
	Carries     uint16 // an EtherType, such as TypeEthernet; 0 if unknown
	Encap       Encap
	HasKey      bool
	HasChecksum bool
	Critical    bool // it has options that an endpoint must understand
}

// Tunnel returns the kind of tunnel that e is a form of.
func (e Encap) Tunnel() flow.Tunnel {
	return [...]flow.Tunnel{GRE: flow.GRE, GREEthernet: flow.GRE, ERSPAN: flow.ERSPAN, VXLAN: flow.VXLAN, Geneve: flow.Geneve}[e]
}

// OverUDP reports whether the tunnel's header follows a UDP header.
func (t *Tunnel) OverUDP() bool { return t.Protocol == ProtoUDP }

// parseIPTunnel goes on from an outer header whose protocol is not UDP.
func (h *Headers) parseIPTunnel(frame []byte) drop.Reason {
	for kind := flow.GRE; int(kind) < len(Tunnels); kind++ {
		if Tunnels[kind].Protocol != h.Outer.Protocol {
			continue
		}
		if h.Outer.End > len(frame) {
			return drop.Truncated
		}
		if r := h.enter(frame, kind, h.Outer.Next); r != drop.NotUDP || h.Tunnel == kind {
			return r
		}
	}
	return drop.NotUDP
}

// Open reads the sound, plain datagram that Parse found as a tunnel over UDP, and
// finds the datagram within. If the tunnel's own header is unsound, h.Tunnel stays unset.
func (h *Headers) Open(frame []byte, kind flow.Tunnel) drop.Reason {
	h.OuterPort = h.DstPort(frame)
	h.Outer.End = h.Outer.Next + UDPSize + h.PayloadLen
	h.Inner = IP{}
	h.PayloadLen = 0
	return h.enter(frame, kind, h.Outer.Next+UDPSize)
}

// Reparse reads the headers of a delivered tunnel packet as they were read when it
// arrived, and returns its frame. If the packet had no tunnel, or a handler has
// written over it, h.Tunnel is NoTunnel.
func (h *Headers) Reparse(d *Desc) (frame []byte) {
	frame = d.Bytes()
	kind := d.Encap.Tunnel()
	if h.Parse(frame) == drop.None && h.Encap == Plain && Tunnels[kind].OverUDP() {
		h.Open(frame, kind)
	}
	if h.Encap != d.Encap {
		*h = Headers{}
	}
	return frame
}

// enter reads a tunnel's header, and then what it carries.
func (h *Headers) enter(frame []byte, kind flow.Tunnel, at int) drop.Reason {
	frame = frame[:h.Outer.End]
	found, r := Tunnels[kind].Parse(frame[at:])
	if r != drop.None {
		return r
	}
	h.Tunnel = kind
	h.Encap = found.Encap
	h.Key, h.HasKey = found.Key, found.HasKey
	h.Critical = found.Critical
	h.CarriedAt = at + int(found.Size)
	h.CarriesEthernet = found.Carries == TypeEthernet
	etherType, ipAt := found.Carries, h.CarriedAt
	if h.CarriesEthernet {
		etherType, ipAt, h.Labelled = skipMirrored(frame, h.CarriedAt)
	}
	if r := h.Inner.parse(frame, ipAt, etherType); r != drop.None {
		return r
	}
	return h.parseUDP(frame)
}
