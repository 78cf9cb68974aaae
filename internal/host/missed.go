//go:build linux

package host

import (
	"errors"
	"fmt"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// Missed returns a link's rx_missed_errors: the frames that its device dropped for
// want of a buffer. It may wait for firmware.
func (Linux) Missed(index int) (uint64, error) {
	n, err := readMissed(index)
	if err != nil {
		return 0, fmt.Errorf("reading the statistics of interface %d: %w", index, err)
	}
	return n, nil
}

func readMissed(index int) (uint64, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	request := make([]byte, unix.SizeofIfInfomsg)
	native.PutUint32(request[4:], uint32(index))
	replies, err := conn.Execute(netlink.Message{Header: netlink.Header{Type: unix.RTM_GETLINK, Flags: netlink.Request}, Data: request})
	if err != nil {
		return 0, err
	}
	const missedAt = 15 * 8 // in struct rtnl_link_stats64
	for _, reply := range replies {
		if stats := rtnl.ParseAttrs(reply.Data, unix.SizeofIfInfomsg)[unix.IFLA_STATS64]; len(stats) >= missedAt+8 {
			return native.Uint64(stats[missedAt:]), nil
		}
	}
	return 0, errors.New("the kernel gave none")
}
