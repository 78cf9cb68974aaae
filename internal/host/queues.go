//go:build linux

package host

import (
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// countQueues lowers each link's queue counts to those in use, which rtnetlink
// does not tell. It asks the driver, and then sysfs. If neither knows, all are in use.
func countQueues(links []Link) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for i := range links {
		l := &links[i]
		if l.RXQueues == 1 && l.TXQueues == 1 {
			continue
		}
		rx, tx := channelsOf(fd, l.Name)
		if rx == 0 || tx == 0 {
			rx, tx = sysfsQueuesOf(l)
		}
		if rx > 0 && tx > 0 {
			l.RXQueues = rx
			l.TXQueues = tx
		}
	}
	return nil
}

// channelsOf returns what ethtool -l shows, or zeros if the driver does not tell.
func channelsOf(fd int, name string) (rx, tx int) {
	type channels struct { // struct ethtool_channels
		command             uint32
		_                   [4]uint32 // the limits
		rx, tx, _, combined uint32
	}
	c := &channels{command: unix.ETHTOOL_GCHANNELS}
	if ethtool(fd, name, unsafe.Pointer(c)) != nil {
		return 0, 0
	}
	return int(c.rx + c.combined), int(c.tx + c.combined)
}

// sysfsQueuesOf returns zeros if sysfs lacks the link, as it may show another namespace.
func sysfsQueuesOf(l *Link) (rx, tx int) {
	dir := "/sys/class/net/" + l.Name
	index, err := os.ReadFile(dir + "/ifindex")
	if err != nil || strings.TrimSpace(string(index)) != strconv.Itoa(l.Index) {
		return 0, 0
	}
	queues, err := os.ReadDir(dir + "/queues")
	if err != nil {
		return 0, 0
	}
	for _, q := range queues {
		if strings.HasPrefix(q.Name(), "rx-") {
			rx++
		} else {
			tx++
		}
	}
	return rx, tx
}
