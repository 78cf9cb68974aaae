// Package header writes packets' headers: those of outgoing frames, and those
// that sockets do not pass on. It allocates nothing for a packet.
package header

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// DefaultTTL is the TTL of replies, and of a Spec that names none.
const DefaultTTL = 64

const encapLimitSize = 8

// A Spec describes the headers of a stream of datagrams.
type Spec struct {
	SrcMAC, DstMAC [6]byte
	VLANs          [2]Tag         // outermost first
	Src, Dst       netip.AddrPort // of one family, and not IPv4-mapped
	TTL, TOS       uint8
	Tunnel         Tunnel
}

// A Tag is a VLAN tag. It is left out if its TPID is 0.
type Tag struct{ TPID, TCI uint16 }

// A Tunnel wraps IP in GRE, or in VXLAN or Geneve if Overlay says so. It is left
// out if Remote is zero.
type Tunnel struct {
	Local, Remote netip.Addr // of one family
	Overlay       Overlay
	Key           uint32
	HasKey        bool
	Checksum      bool  // GRE's, or the outer UDP checksum, which IPv6 always gets
	TTL           uint8 // 0 takes the datagram's
	TOS           uint8
	// The option of RFC 2473, which an ip6gre device sends by default.
	EncapLimit    uint8
	HasEncapLimit bool
}

// An Overlay is what a tunnel over UDP has more than GRE. Its VNI is the Tunnel's Key.
type Overlay struct {
	Kind             flow.Tunnel // VXLAN, Geneve, or NoTunnel for none
	SrcPort, DstPort uint16
	SrcMAC, DstMAC   [6]byte // of the Ethernet frame that a Template puts inside
}

// OverUDP reports whether the tunnel is VXLAN or Geneve.
func (t *Tunnel) OverUDP() bool { return t.Overlay.Kind != flow.NoTunnel }

// Overhead returns the bytes that the tunnel adds to an IP packet.
func (t *Tunnel) Overhead() int {
	if !t.Remote.IsValid() {
		return 0
	}
	size := ipSize(t.Remote) + t.headerSize()
	if t.OverUDP() {
		size += packet.EthernetSize
	}
	if t.sendsEncapLimit() {
		size += encapLimitSize
	}
	return size
}

func (t *Tunnel) sendsEncapLimit() bool { return t.HasEncapLimit && t.Remote.Is6() && !t.OverUDP() }

// headerSize returns the bytes between the outer IP header and what is carried.
func (t *Tunnel) headerSize() int {
	if t.OverUDP() {
		return packet.UDPSize + packet.OverlaySize
	}
	size := packet.GRESize
	if t.Checksum {
		size += greFieldSize
	}
	if t.HasKey {
		size += greFieldSize
	}
	return size
}

// MaxPayload returns the largest payload whose outermost IP packet fits an MTU.
func (s *Spec) MaxPayload(mtu int) int {
	return min(mtu, maxPacket) - s.Tunnel.Overhead() - ipSize(s.Dst.Addr()) - packet.UDPSize
}

// maxPacket is the most that IPv4's length field can say.
const maxPacket = 0xffff
