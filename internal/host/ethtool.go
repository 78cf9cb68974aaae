//go:build linux

package host

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ethtool sends a command to an interface's driver, which answers in the same memory.
func ethtool(fd int, name string, command unsafe.Pointer) error {
	request := struct { // struct ifreq
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: command}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}

// Coalesces reports whether an interface has GRO on. It is false if that cannot be read.
func (Linux) Coalesces(name string) bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	value := &struct{ command, on uint32 }{command: unix.ETHTOOL_GGRO} // struct ethtool_value
	return ethtool(fd, name, unsafe.Pointer(value)) == nil && value.on != 0
}

// Statistics returns what ethtool -S shows for an interface, which is nothing if
// its driver keeps none. It needs no privilege, and may wait for firmware.
func (Linux) Statistics(name string) (map[string]uint64, error) {
	statistics, err := readStatistics(name)
	if err != nil {
		return nil, fmt.Errorf("reading the statistics of %s: %w", name, err)
	}
	return statistics, nil
}

func readStatistics(name string) (map[string]uint64, error) {
	const (
		setStatistics = 1  // ETH_SS_STATS
		nameSize      = 32 // ETH_GSTRING_LEN
		namesAt       = 12 // in struct ethtool_gstrings
		valuesAt      = 8  // in struct ethtool_stats
	)
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	info, err := unix.IoctlGetEthtoolDrvinfo(fd, name)
	if errors.Is(err, unix.EOPNOTSUPP) || err == nil && info.N_stats == 0 {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	count := int(info.N_stats)
	names, err := askList(fd, name, namesAt+count*nameSize, unix.ETHTOOL_GSTRINGS, setStatistics)
	if err != nil {
		return nil, err
	}
	values, err := askList(fd, name, valuesAt+count*8, unix.ETHTOOL_GSTATS, 0)
	if err != nil {
		return nil, err
	}
	if int(native.Uint32(names[namesAt-4:])) != count || int(native.Uint32(values[valuesAt-4:])) != count {
		return nil, errors.New("their number changed meanwhile")
	}
	statistics := make(map[string]uint64, count)
	for i := range count {
		statistics[unix.ByteSliceToString(names[namesAt+i*nameSize:][:nameSize])] = native.Uint64(values[valuesAt+i*8:])
	}
	return statistics, nil
}

// askList runs a command whose answer should have size bytes. The kernel writes as
// many entries as the driver has by then, so a guard page follows the buffer.
func askList(fd int, name string, size int, command, argument uint32) ([]byte, error) {
	page := os.Getpagesize()
	usable := (size + page - 1) / page * page
	buffer, err := unix.Mmap(-1, 0, usable+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	native.PutUint32(buffer, command)
	native.PutUint32(buffer[4:], argument)
	err = unix.Mprotect(buffer[usable:], unix.PROT_NONE)
	if err == nil {
		err = ethtool(fd, name, unsafe.Pointer(&buffer[0]))
	}
	answer := append([]byte(nil), buffer[:size]...)
	return answer, errors.Join(err, unix.Munmap(buffer))
}
