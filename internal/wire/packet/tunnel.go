package packet

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// A Tunnel is all that the wire format says about one kind of tunnel.
type Tunnel struct {
	// Protocol is that of the outer IP header. If it is UDP, Port is the usual
	// destination port, and the tunnel's header follows UDP's.
	Protocol uint8
	Port     uint16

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
}

// A TunnelHeader is what lies between the outer headers and what they carry.
type TunnelHeader struct {
	Key         uint32
	Size        uint16 // Write ignores this and Encap
	Carries     uint16 // an EtherType, such as TypeEthernet; 0 if unknown
	Encap       Encap
	HasKey      bool
	HasChecksum bool
}

// tunnelAt returns where the row's header would start, or 0 if the outer
// headers rule it out.
func (t *Tunnel) tunnelAt(frame []byte, outer *IP) int {
	switch {
	case t.Protocol != outer.Protocol || t.Parse == nil:
		return 0
	case t.Protocol != ProtoUDP:
		return outer.Next
	case outer.holds(frame, UDPSize) == drop.None && be.Uint16(frame[outer.Next+2:]) == t.Port:
		return outer.Next + UDPSize
	}
	return 0
}

// parseTunnel reads the header of the tunnel that the frame is in, if any, and
// returns the type of what it carries.
func (h *Headers) parseTunnel(frame []byte) (etherType uint16, r drop.Reason) {
	for kind := range Tunnels {
		row := &Tunnels[kind]
		at := row.tunnelAt(frame, &h.Outer)
		if at == 0 {
			continue
		}
		if h.Outer.End > len(frame) {
			return 0, drop.Truncated
		}
		var found TunnelHeader
		if found, r = row.Parse(frame[at:h.Outer.End]); r == drop.NotUDP {
			continue
		}
		if r != drop.None {
			return 0, r
		}
		h.Tunnel = flow.Tunnel(kind)
		h.Encap = found.Encap
		h.Key, h.HasKey = found.Key, found.HasKey
		h.CarriedAt = at + int(found.Size)
		h.CarriesEthernet = found.Carries == TypeEthernet
		return found.Carries, drop.None
	}
	return 0, r
}
