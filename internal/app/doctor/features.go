package doctor

import (
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/netdev.h.
const (
	netdevGet, netdevIndex, netdevXDPFeatures = 1, 1, 3

	xdpRedirect, xdpZeroCopy, xdpMultiBuffer = 1 << 1, 1 << 3, 1 << 5
)

// listXDPFeatures returns what it can find, by interface index.
func listXDPFeatures() map[int]uint64 {
	conn, err := netlink.Dial(unix.NETLINK_GENERIC, nil)
	if err != nil {
		return nil
	}
	defer conn.Close()

	// Asking for the family by name would run modprobe where it is missing.
	var family uint16
	dump(conn, unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, func(d *netlink.AttributeDecoder) (done bool) {
		if d.Type() == unix.CTRL_ATTR_FAMILY_NAME && d.String() != "netdev" {
			return true
		} else if d.Type() == unix.CTRL_ATTR_FAMILY_ID { // it follows the name
			family = d.Uint16()
		}
		return false
	})
	if family == 0 {
		return nil
	}
	features, index := map[int]uint64{}, 0
	dump(conn, family, netdevGet, func(d *netlink.AttributeDecoder) (done bool) {
		if d.Type() == netdevIndex { // it comes first
			index = int(d.Uint32())
		} else if d.Type() == netdevXDPFeatures {
			features[index] = d.Uint64()
		}
		return false
	})
	return features
}

// dump runs a generic netlink command, and visits each reply's attributes until done.
func dump(conn *netlink.Conn, family uint16, command byte, visit func(*netlink.AttributeDecoder) (done bool)) {
	header := []byte{command, 1, 0, 0} // struct genlmsghdr
	replies, _ := conn.Execute(netlink.Message{Header: netlink.Header{Type: netlink.HeaderType(family), Flags: netlink.Request | netlink.Dump}, Data: header})
	for _, reply := range replies {
		d, err := netlink.NewAttributeDecoder(reply.Data[min(len(header), len(reply.Data)):])
		for done := err != nil; !done && d.Next(); {
			done = visit(d)
		}
	}
}
