package route

import (
	"encoding"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
)

var native, be = binary.NativeEndian, binary.BigEndian

// attrs holds a message's attributes by type. It reads those that package
// rtnetlink leaves out. One that is missing or short reads as zero.
type attrs map[uint16][]byte

// parseAttrs reads what follows a fixed header of that size.
func parseAttrs(b []byte, headerSize int) attrs {
	a := attrs{}
	if d, err := netlink.NewAttributeDecoder(b[min(headerSize, len(b)):]); err == nil {
		for d.Next() {
			a[d.Type()] = d.Bytes()
		}
	}
	return a
}

func (a attrs) has(t uint16) bool { _, ok := a[t]; return ok }

func (a attrs) nested(t uint16) attrs { return parseAttrs(a[t], 0) }

func (a attrs) text(t uint16) string { return unix.ByteSliceToString(a[t]) }

func (a attrs) u8(t uint16) uint8 { return a.bytes(t, 0, 1)[0] }

func (a attrs) u32(t uint16) uint32 { return native.Uint32(a.bytes(t, 0, 4)) }

func (a attrs) bytes(t uint16, at, n int) []byte {
	if len(a[t]) < at+n {
		return make([]byte, n)
	}
	return a[t][at : at+n]
}

func (a attrs) addr(t uint16) netip.Addr {
	addr, _ := netip.AddrFromSlice(a[t])
	return addr
}

func (a attrs) setU32(t uint16, v uint32) { a[t] = native.AppendUint32(nil, v) }

func (a attrs) encode() []byte {
	var list []netlink.Attribute
	for t, data := range a {
		list = append(list, netlink.Attribute{Type: t, Data: data})
	}
	b, _ := netlink.MarshalAttributes(list) // fails only past 64 KiB
	return b
}

// execute sends a request: a fixed header, then attributes.
func execute(conn host.Netlink, kind netlink.HeaderType, flags netlink.HeaderFlags, head encoding.BinaryMarshaler, a attrs) ([]netlink.Message, error) {
	b, err := head.MarshalBinary()
	if err != nil {
		return nil, err
	}
	return conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: append(b, a.encode()...)})
}

// get asks for one object.
func get(conn host.Netlink, kind netlink.HeaderType, head encoding.BinaryMarshaler, a attrs) ([]byte, error) {
	replies, err := execute(conn, kind, 0, head, a)
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return nil, errno
	} else if err != nil {
		return nil, err
	}
	if len(replies) != 1 {
		return nil, fmt.Errorf("the kernel gave %d answers to one question", len(replies))
	}
	return replies[0].Data, nil
}

func familyOf(a netip.Addr) uint8 {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
