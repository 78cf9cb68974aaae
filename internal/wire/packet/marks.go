package packet

import "github.com/millrace-io/millrace/internal/hw/mem"

// Marks are what a datagram has besides its addresses and its payload. On one that
// is sent, each that is 0 takes its default.
type Marks struct {
	Link         int32 // an interface's index
	TTL          uint8
	Class        uint8 // DSCP in the high six bits, and ECN in the low two
	DontFragment bool
}

// TTLAndClass reads an IP header of either version.
func TTLAndClass(ip []byte) (ttl, class uint8) {
	if ip[0]>>4 == 4 {
		return ip[8], ip[1]
	}
	return ip[7], uint8(be.Uint16(ip) >> 4)
}

// TTLAndClass returns those of the innermost IP header.
func (d *Desc) TTLAndClass() (ttl, class uint8) {
	return TTLAndClass(mem.Slice[byte](d.Frame+uintptr(d.IPAt), IPv4Size))
}

// LinkSize is the room before a frame that LinkKnown needs.
const LinkSize = 4

// Link returns the index of the interface that a socket named, or 0.
func (d *Desc) Link() int32 {
	if d.Flags&LinkKnown == 0 {
		return 0
	}
	return int32(be.Uint32(mem.At[[LinkSize]byte](d.Frame - LinkSize)[:]))
}

// SetLink writes an interface's index in the LinkSize bytes before the frame,
// unless it is 0. A Desc has no room for it.
func (d *Desc) SetLink(index int32) {
	if index != 0 {
		d.Flags |= LinkKnown
		be.PutUint32(mem.At[[LinkSize]byte](d.Frame - LinkSize)[:], uint32(index))
	}
}
