//go:build linux

package rtnl

import (
	"encoding"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Execute sends a request: a fixed header, then attributes.
func Execute(conn Conn, kind netlink.HeaderType, flags netlink.HeaderFlags, head encoding.BinaryMarshaler, a Attrs) ([]netlink.Message, error) {
	b, err := head.MarshalBinary()
	if err != nil {
		return nil, err
	}
	return conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: append(b, a.Encode()...)})
}

// Get asks for one object.
func Get(conn Conn, kind netlink.HeaderType, head encoding.BinaryMarshaler, a Attrs) ([]byte, error) {
	replies, err := Execute(conn, kind, 0, head, a)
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

const dumpAttempts = 10

// ErrInterrupted means that the kernel's list changed during every attempt to read it.
var ErrInterrupted = fmt.Errorf("the list changed during each of %d attempts to read it", dumpAttempts)

// Dump asks for every object of a kind. It asks again if the list changed
// meanwhile, since the kernel may then have left some out.
func Dump(conn Conn, kind netlink.HeaderType, head encoding.BinaryMarshaler, a Attrs) ([]netlink.Message, error) {
	interrupted := func(m netlink.Message) bool { return m.Header.Flags&netlink.DumpInterrupted != 0 }
	for range dumpAttempts {
		replies, err := Execute(conn, kind, netlink.Dump, head, a)
		if err != nil || !slices.ContainsFunc(replies, interrupted) {
			return replies, err
		}
	}
	return nil, ErrInterrupted
}

// A Command is the fixed header of a generic netlink request.
type Command uint8

// MarshalBinary returns a struct genlmsghdr.
func (c Command) MarshalBinary() ([]byte, error) { return []byte{byte(c), 1, 0, 0}, nil }

// A Family is a generic netlink family.
type Family struct {
	ID     netlink.HeaderType
	Groups map[string]uint32
}

// ErrNoFamily means that the kernel lacks a generic netlink family.
var ErrNoFamily = errors.New("no such netlink family")

// FindFamily lists the families, as asking for a missing one by name would run modprobe.
func FindFamily(conn Conn, name string) (Family, error) {
	replies, err := Dump(conn, unix.GENL_ID_CTRL, Command(unix.CTRL_CMD_GETFAMILY), nil)
	if err != nil {
		return Family{}, err
	}
	for _, m := range replies {
		a := ParseAttrs(m.Data, unix.GENL_HDRLEN)
		if a.Text(unix.CTRL_ATTR_FAMILY_NAME) != name {
			continue
		}
		f := Family{ID: netlink.HeaderType(a.U16(unix.CTRL_ATTR_FAMILY_ID)), Groups: map[string]uint32{}}
		for _, b := range a.Nested(unix.CTRL_ATTR_MCAST_GROUPS) {
			group := ParseAttrs(b, 0)
			f.Groups[group.Text(unix.CTRL_ATTR_MCAST_GRP_NAME)] = group.U32(unix.CTRL_ATTR_MCAST_GRP_ID)
		}
		return f, nil
	}
	return Family{}, fmt.Errorf("%w: %s", ErrNoFamily, name)
}

// Unavailable reports whether the kernel, an emulator or a security policy rules something out.
func Unavailable(err error) bool {
	return errors.Is(err, ErrNoFamily) || errors.Is(err, os.ErrPermission) || errors.Is(err, errors.ErrUnsupported) ||
		errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EPFNOSUPPORT) || errors.Is(err, unix.EAFNOSUPPORT)
}

// FamilyOf returns AF_INET or AF_INET6.
func FamilyOf(a netip.Addr) uint8 {
	if a.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
