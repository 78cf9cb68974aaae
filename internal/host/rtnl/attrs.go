// Package rtnl makes netlink requests, and reads the attributes of the replies.
package rtnl

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/mdlayher/netlink"
)

var native = binary.NativeEndian

// Attrs holds a message's attributes by type. It reads those that package
// rtnetlink leaves out. One that is missing or short reads as zero.
type Attrs map[uint16][]byte

// ParseAttrs reads what follows a fixed header of that size.
func ParseAttrs(b []byte, headerSize int) Attrs {
	a := Attrs{}
	if d, err := netlink.NewAttributeDecoder(b[min(headerSize, len(b)):]); err == nil {
		for d.Next() {
			a[d.Type()] = d.Bytes()
		}
	}
	return a
}

// Has reports whether an attribute is present.
func (a Attrs) Has(t uint16) bool {
	_, ok := a[t]
	return ok
}

// Nested returns the attributes inside one.
func (a Attrs) Nested(t uint16) Attrs { return ParseAttrs(a[t], 0) }

// Text reads a string.
func (a Attrs) Text(t uint16) string {
	text, _, _ := strings.Cut(string(a[t]), "\x00")
	return text
}

// U8 reads a byte.
func (a Attrs) U8(t uint16) uint8 { return a.Bytes(t, 0, 1)[0] }

// U16 reads a number in the host's byte order.
func (a Attrs) U16(t uint16) uint16 { return native.Uint16(a.Bytes(t, 0, 2)) }

// U32 reads a number in the host's byte order.
func (a Attrs) U32(t uint16) uint32 { return native.Uint32(a.Bytes(t, 0, 4)) }

// U64 reads a number in the host's byte order, from an offset.
func (a Attrs) U64(t uint16, offset int) uint64 { return native.Uint64(a.Bytes(t, offset, 8)) }

// Bytes returns n bytes of an attribute, from an offset.
func (a Attrs) Bytes(t uint16, offset, n int) []byte {
	if len(a[t]) < offset+n {
		return make([]byte, n)
	}
	return a[t][offset : offset+n]
}

// Addr reads an IP address.
func (a Attrs) Addr(t uint16) netip.Addr {
	addr, _ := netip.AddrFromSlice(a[t])
	return addr
}

// SetU32 writes a number in the host's byte order.
func (a Attrs) SetU32(t uint16, v uint32) { a[t] = native.AppendUint32(nil, v) }

// Encode returns the attributes as a message holds them.
func (a Attrs) Encode() []byte {
	var list []netlink.Attribute
	for t, data := range a {
		list = append(list, netlink.Attribute{Type: t, Data: data})
	}
	b, _ := netlink.MarshalAttributes(list) // fails only past 64 KiB
	return b
}
