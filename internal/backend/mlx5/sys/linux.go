package sys

import (
	"io/fs"
	"math/bits"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// Linux is the running kernel. Its methods implement [Kernel].
type Linux struct {
	host.Linux
	mem.System
}

func (Linux) Open(path string) (fd int, deviceNumber uint64, err error) {
	if fd, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return -1, 0, err
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err != nil {
		unix.Close(fd)
		return -1, 0, err
	}
	return fd, st.Rdev, nil
}

// Ioctl uses Syscall rather than RawSyscall because commands wait on firmware.
func (Linux) Ioctl(fd int, request uint, arg []byte) error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(request), uintptr(unsafe.Pointer(&arg[0])))
		if errno == 0 {
			return nil
		}
		if errno != unix.EINTR {
			return errno
		}
	}
}

// ReadTimer reads two big-endian words, the high one first (mlx5_read_time).
func (Linux) ReadTimer(registers uintptr) uint64 {
	word := func(at uintptr) uint64 {
		return uint64(bits.ReverseBytes32(atomic.LoadUint32(mem.At[uint32](registers + at))))
	}
	high := word(0)
	low := word(4)
	if again := word(0); again != high {
		return again<<32 | word(4)
	}
	return high<<32 | low
}

func (Linux) Close(fd int) error { return unix.Close(fd) }

func (Linux) Sysfs() fs.FS { return os.DirFS("/sys") }

func (Linux) DialRDMA() (host.Netlink, error) {
	conn, err := netlink.Dial(unix.NETLINK_RDMA, nil)
	if err != nil {
		return nil, err
	}
	return conn, nil
}
