// Package header writes packets' headers: those of outgoing frames, and those
// that sockets do not pass on. It allocates nothing for a packet.
package header

import (
	"net/netip"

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

// A Tunnel wraps IP in GRE. It is left out if Remote is zero.
type Tunnel struct {
	Local, Remote netip.Addr // of one family
	Key           uint32
	HasKey        bool
	Checksum      bool
	TTL           uint8 // 0 takes the datagram's
	TOS           uint8
	// The option of RFC 2473, which an ip6gre device sends by default.
	EncapLimit    uint8
	HasEncapLimit bool
}

// Overhead returns the bytes that the tunnel adds to an IP packet.
func (t *Tunnel) Overhead() int {
	if !t.Remote.IsValid() {
		return 0
	}
	size := ipSize(t.Remote) + t.greSize()
	if t.sendsEncapLimit() {
		size += encapLimitSize
	}
	return size
}

func (t *Tunnel) sendsEncapLimit() bool { return t.HasEncapLimit && t.Remote.Is6() }

func (t *Tunnel) greSize() int {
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
