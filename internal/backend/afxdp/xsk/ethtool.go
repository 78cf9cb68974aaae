package xsk

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Hardware is what ethtool tells of an interface. What it cannot tell is zero.
type Hardware struct {
	Driver     string
	Queues     int // that receive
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
	const rxCount, combinedCount = 5, 8 // words of struct ethtool_channels
	channels := ethtool(fd, name, unix.ETHTOOL_GCHANNELS)
	h.Queues = int(channels[rxCount] + channels[combinedCount])
	const flagRXVLAN = 1 << 8
	h.StripsTags = ethtool(fd, name, unix.ETHTOOL_GFLAGS)[1]&flagRXVLAN != 0
	return h
}

// ethtool runs a command whose argument is a few words, which a failure leaves zero.
func ethtool(fd int, name string, command uint32) *[9]uint32 {
	request := struct {
		name [unix.IFNAMSIZ]byte
		data *[9]uint32
		_    [16]byte
	}{data: &[9]uint32{command}}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return request.data
}
