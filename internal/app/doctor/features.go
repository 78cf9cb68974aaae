package doctor

import (
	"encoding/binary"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// From linux/netdev.h.
const (
	netdevGet, netdevIndex, netdevXDPFeatures = 1, 1, 3

	xdpRedirect, xdpZeroCopy, xdpMultiBuffer = 1 << 1, 1 << 3, 1 << 5
)

// listXDPFeatures returns them by interface index.
func listXDPFeatures() (map[int]uint64, error) {
	conn, err := netlink.Dial(unix.NETLINK_GENERIC, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	family, err := rtnl.FindFamily(conn, "netdev")
	if err != nil {
		return nil, err
	}
	replies, err := rtnl.Dump(conn, family.ID, rtnl.Command(netdevGet), nil)
	features := map[int]uint64{}
	for _, m := range replies {
		a := rtnl.ParseAttrs(m.Data, unix.GENL_HDRLEN)
		features[int(a.U32(netdevIndex))] = a.U64(netdevXDPFeatures, 0)
	}
	return features, err
}

// counterWords has the place of each counter in struct rtnl_link_stats64.
var counterWords = map[string]int{
	"rx_packets": 0, "tx_packets": 1, "rx_errors": 4, "tx_errors": 5, "rx_dropped": 6, "tx_dropped": 7, "rx_missed_errors": 15,
}

// listNetdevs reads the counters and the XDP programs, which host.Link leaves out.
func listNetdevs() (map[int]Netdev, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	replies, err := rtnl.Dump(conn, unix.RTM_GETLINK, &rtnetlink.LinkMessage{}, nil)
	netdevs := map[int]Netdev{}
	for _, m := range replies {
		if len(m.Data) >= unix.SizeofIfInfomsg {
			index := int(binary.NativeEndian.Uint32(m.Data[4:]))
			netdevs[index] = netdevOf(rtnl.ParseAttrs(m.Data, unix.SizeofIfInfomsg))
		}
	}
	return netdevs, err
}

func netdevOf(a rtnl.Attrs) Netdev {
	const attachedToSKB = 2
	xdp := a.Nested(unix.IFLA_XDP)
	attached := xdp.U8(unix.IFLA_XDP_ATTACHED)
	n := Netdev{HasProgram: attached != 0, IsGeneric: attached == attachedToSKB, ProgramID: xdp.U32(unix.IFLA_XDP_PROG_ID)}
	if a.Has(unix.IFLA_STATS64) {
		n.Counters = map[string]uint64{}
		for name, word := range counterWords {
			n.Counters[name] = a.U64(unix.IFLA_STATS64, 8*word)
		}
	}
	return n
}
