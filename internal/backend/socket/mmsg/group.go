package mmsg

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// These are the requests of RFC 3678, which serve both families. Each begins with
// a struct group_req: a link's index, padding, and the group.

// storageSize is that of a struct sockaddr_storage.
const storageSize = 128

func appendAddrs(request []byte, addrs ...netip.Addr) []byte {
	for _, addr := range addrs {
		var storage [storageSize]byte
		(*Name)(storage[:]).set(netip.AddrPortFrom(addr, 0), 0)
		request = append(request, storage[:]...)
	}
	return request
}

func groupRequest(link int, group netip.Addr) []byte {
	return appendAddrs(le.AppendUint64(nil, uint64(link)), group)
}

func setGroupOption(fd int, group netip.Addr, option int, request []byte) error {
	level := unix.SOL_IP
	if group.Is6() {
		level = unix.SOL_IPV6
	}
	return unix.SetsockoptString(fd, level, option, string(request))
}

// Join joins a group on a link, for one source or, with none, for all.
func Join(fd, link int, group netip.Addr, source []netip.Addr) error {
	option := unix.MCAST_JOIN_GROUP
	if len(source) > 0 {
		option = unix.MCAST_JOIN_SOURCE_GROUP
	}
	return setGroupOption(fd, group, option, appendAddrs(groupRequest(link, group), source...))
}

// SetSources replaces the sources of a group that has been joined. None means all.
func SetSources(fd, link int, group netip.Addr, sources []netip.Addr) error {
	var mode uint32 = unix.MCAST_INCLUDE
	if len(sources) == 0 {
		mode = unix.MCAST_EXCLUDE
	}
	request := le.AppendUint32(groupRequest(link, group), mode)
	request = le.AppendUint32(request, uint32(len(sources)))
	return setGroupOption(fd, group, unix.MCAST_MSFILTER, appendAddrs(request, sources...))
}

// Leave undoes Join.
func Leave(fd, link int, group netip.Addr) error {
	return setGroupOption(fd, group, unix.MCAST_LEAVE_GROUP, groupRequest(link, group))
}
