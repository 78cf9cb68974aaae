package xsk

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Hardware is what ethtool tells of an interface. What it cannot tell is zero.
type Hardware struct {
	Driver     string
	StripsTags bool
}

// Inspect asks an interface's driver about it.
func Inspect(name string) (h Hardware) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return h
	}
	defer unix.Close(fd)
	if info, err := unix.IoctlGetEthtoolDrvinfo(fd, name); err == nil {
		h.Driver = unix.ByteSliceToString(info.Driver[:])
	}
	const flagRXVLAN = 1 << 8
	h.StripsTags = ethtool(fd, name, unix.ETHTOOL_GFLAGS)[1]&flagRXVLAN != 0
	return h
}

// ethtool runs a command whose argument is a struct ethtool_value. A driver
// that lacks the command leaves the value zero.
func ethtool(fd int, name string, command uint32) *[2]uint32 {
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *[2]uint32
		_    [16]byte
	}{data: &[2]uint32{command}}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return request.data
}
