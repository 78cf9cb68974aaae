package packet

import "net/netip"

// MACFor returns the Ethernet address of a multicast or broadcast destination,
// and unicast for any other.
func MACFor(dst netip.Addr, unicast [6]byte) [6]byte {
	b := dst.As16()
	switch {
	case dst == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return [6]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	case !dst.IsMulticast():
		return unicast
	case dst.Is4():
		return [6]byte{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return [6]byte{0x33, 0x33, b[12], b[13], b[14], b[15]}
}
