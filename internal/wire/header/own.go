package header

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Own is what a reply needs to know of the interface.
type Own struct {
	Index int32 // 0 if the kernel does not know it
	MAC   [6]byte
	MTU   int
	// Addrs supplies the source of a reply to a multicast or broadcast, the
	// preferred ones first.
	Addrs []netip.Prefix
}

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// Answerable reports whether a packet has a sender that a reply can go to.
func Answerable(d *packet.Desc) bool {
	if d.UDPAt == 0 || d.Encap == packet.ERSPAN {
		return false
	}
	src := d.Src()
	return src.Port() != 0 && isHost(src.Addr())
}

func isHost(a netip.Addr) bool {
	return !a.IsMulticast() && !a.IsUnspecified() && a != limitedBroadcast
}

// Source returns the address from which to answer a packet that peer sent to
// dst. That is dst, unless it names no single host.
func (o *Own) Source(peer, dst netip.Addr) (src netip.Addr, ok bool) {
	if isHost(dst) && !o.isSubnetBroadcast(dst) {
		return dst, true
	}
	for _, p := range o.Addrs {
		a := p.Addr()
		switch {
		case p.Contains(peer):
			return a, true
		case a.Is4() != peer.Is4():
		case !src.IsValid(), src.IsLinkLocalUnicast() && !a.IsLinkLocalUnicast():
			src = a
		}
	}
	return src, src.IsValid()
}

func (o *Own) isSubnetBroadcast(a netip.Addr) bool {
	if !endsLikeBroadcast(a) {
		return false
	}
	b := a.As4()
	for _, p := range o.Addrs {
		// Networks of one or two addresses have none (RFC 3021).
		if p.Bits() < 31 && p.Contains(a) && ^be.Uint32(b[:])<<p.Bits() == 0 {
			return true
		}
	}
	return false
}

func endsLikeBroadcast(a netip.Addr) bool { return a.Is4() && a.As4()[3]&3 == 3 }
