// Package mmsg holds the layouts and raw system calls with which batches of
// messages move through sockets. An Inbox or a Batch points into itself, so it
// must be mapped or pinned.
package mmsg

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Both of the supported architectures are little-endian.
var le, be = binary.LittleEndian, binary.BigEndian

// header is struct mmsghdr, with integers for its pointers.
type header struct {
	name       uintptr
	nameLen    uint32
	_          uint32
	iov        uintptr
	iovLen     uint64
	control    uintptr
	controlLen uint64
	flags      int32
	_          uint32
	length     uint32
	_          uint32
}

type iovec struct {
	base   uintptr
	length uint64
}

// A Name is a sockaddr_in or a sockaddr_in6.
type Name [32]byte

// Port returns the port.
func (n *Name) Port() uint16 { return be.Uint16(n[2:]) }

// Addr4 returns the address of a sockaddr_in, as a little-endian load reads it.
func (n *Name) Addr4() uint32 { return le.Uint32(n[4:]) }

// Addr6 returns the address of a sockaddr_in6.
func (n *Name) Addr6() *[16]byte { return (*[16]byte)(n[8:]) }

func (n *Name) set(to netip.AddrPort, link int) (size uint32) {
	*n = Name{}
	be.PutUint16(n[2:], to.Port())
	if to.Addr().Is4() {
		le.PutUint16(n[:], unix.AF_INET)
		*(*[4]byte)(n[4:]) = to.Addr().As4()
		return unix.SizeofSockaddrInet4
	}
	le.PutUint16(n[:], unix.AF_INET6)
	*n.Addr6() = to.Addr().As16()
	le.PutUint32(n[24:], uint32(link))
	return unix.SizeofSockaddrInet6
}

const cmsgHeader = unix.SizeofCmsghdr

func cmsgSpace(length uint64) uint64 { return (length + 7) &^ 7 }

// Memory returns the bytes charged to a socket's receive buffer, and how many
// packets the socket has dropped. That count wraps.
func Memory(fd int) (queued, drops uint32, err error) {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return 0, 0, errno
	}
	return info[unix.SK_MEMINFO_RMEM_ALLOC], info[unix.SK_MEMINFO_DROPS], nil
}

// Ready returns the events of an epoll descriptor, in room, without waiting.
func Ready(epoll int, room []unix.EpollEvent) []unix.EpollEvent {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&room[0])), uintptr(len(room)), 0, 0, 0)
	if errno != 0 {
		return nil
	}
	return room[:n]
}
