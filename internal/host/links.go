//go:build linux

package host

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// Linux is the running kernel. It implements [Source].
type Linux struct{}

var native = binary.NativeEndian

// Links implements [Source].
func (Linux) Links() ([]Link, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	defer conn.Close()
	links, err := readLinks(conn)
	if err != nil {
		return nil, err
	}
	if err := countQueues(links); err != nil {
		return nil, fmt.Errorf("counting the interfaces' queues: %w", err)
	}
	return links, nil
}

// readLinks gives each link the most queues that it can have, not those in use.
func readLinks(conn Netlink) ([]Link, error) {
	const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS; some drivers ask their firmware for them
	filter := rtnl.Attrs{}
	filter.SetU32(unix.IFLA_EXT_MASK, skipStats)
	messages, err := rtnl.Dump(conn, unix.RTM_GETLINK, &rtnetlink.LinkMessage{}, filter)
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	addresses, err := rtnl.Dump(conn, unix.RTM_GETADDR, &rtnetlink.AddressMessage{}, nil)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	prefixes := map[int][]netip.Prefix{}
	tentative := map[int][]netip.Addr{}
	for _, m := range addresses {
		if index, prefix, usable := parseAddress(m.Data); usable {
			prefixes[index] = append(prefixes[index], prefix)
		} else if prefix.IsValid() {
			tentative[index] = append(tentative[index], prefix.Addr())
		}
	}
	links := make([]Link, len(messages))
	for i, m := range messages {
		if links[i], err = parseLink(m.Data); err != nil {
			return nil, fmt.Errorf("listing interfaces: %w", err)
		}
		links[i].Addrs = prefixes[links[i].Index]
		links[i].Tentative = tentative[links[i].Index]
	}
	return links, nil
}

// parseAddress reads a struct ifaddrmsg and its attributes.
func parseAddress(b []byte) (link int, prefix netip.Prefix, usable bool) {
	if len(b) < unix.SizeofIfAddrmsg {
		return 0, prefix, false
	}
	family, bits, flags := b[0], int(b[1]), b[2]
	a := rtnl.ParseAttrs(b, unix.SizeofIfAddrmsg)
	// With a peer, IFA_ADDRESS is the peer's.
	prefix = netip.PrefixFrom(cmp.Or(a.Addr(unix.IFA_LOCAL), a.Addr(unix.IFA_ADDRESS)), bits)
	isIP := family == unix.AF_INET || family == unix.AF_INET6
	tentative := flags&unix.IFA_F_TENTATIVE != 0 && flags&unix.IFA_F_OPTIMISTIC == 0
	duplicate := flags&unix.IFA_F_DADFAILED != 0
	return int(native.Uint32(b[4:])), prefix, isIP && prefix.IsValid() && !tentative && !duplicate
}

// parseLink reads a struct ifinfomsg and its attributes. Package rtnetlink
// stumbles over a VLAN's flags, and does not say when a parent's index is
// another namespace's.
func parseLink(b []byte) (Link, error) {
	a := rtnl.ParseAttrs(b, unix.SizeofIfInfomsg)
	if !a.Has(unix.IFLA_IFNAME) {
		return Link{}, fmt.Errorf("the kernel described one in %d bytes that hold no name", len(b))
	}
	flags := native.Uint32(b[8:])
	info := a.Nested(unix.IFLA_LINKINFO)
	l := Link{
		Index:    int(native.Uint32(b[4:])),
		Name:     a.Text(unix.IFLA_IFNAME),
		Kind:     info.Text(unix.IFLA_INFO_KIND),
		MTU:      int(a.U32(unix.IFLA_MTU)),
		Up:       flags&unix.IFF_UP != 0,
		Carrier:  flags&unix.IFF_LOWER_UP != 0,
		Ethernet: native.Uint16(b[2:]) == unix.ARPHRD_ETHER,
		Loopback: flags&unix.IFF_LOOPBACK != 0,
		Master:   int(a.U32(unix.IFLA_MASTER)),
		Foreign:  a.Has(unix.IFLA_LINK_NETNSID),
		RXQueues: max(1, int(a.U32(unix.IFLA_NUM_RX_QUEUES))),
		TXQueues: max(1, int(a.U32(unix.IFLA_NUM_TX_QUEUES))),
	}
	copy(l.MAC[:], a[unix.IFLA_ADDRESS])
	if info.Text(unix.IFLA_INFO_SLAVE_KIND) == "bond" {
		l.Standby = info.Nested(unix.IFLA_INFO_SLAVE_DATA).U8(unix.IFLA_BOND_SLAVE_STATE) != 0
	}

	const devconfHopLimit, devconfMTU = 1, 2 // linux/ipv6.h
	inet6 := a.Nested(unix.IFLA_AF_SPEC).Nested(unix.AF_INET6)
	l.HopLimit = uint8(native.Uint32(inet6.Bytes(unix.IFLA_INET6_CONF, 4*devconfHopLimit, 4)))
	l.IPv6MTU = cmp.Or(int(native.Uint32(inet6.Bytes(unix.IFLA_INET6_CONF, 4*devconfMTU, 4))), l.MTU)

	switch l.Kind {
	case "vlan":
		data := info.Nested(unix.IFLA_INFO_DATA)
		l.VLAN = data.U16(unix.IFLA_VLAN_ID)
		l.VLANProtocol = binary.BigEndian.Uint16(data.Bytes(unix.IFLA_VLAN_PROTOCOL, 0, 2))
		l.VLANPriority = priorityOfZero(data[unix.IFLA_VLAN_EGRESS_QOS])
		if !l.Foreign {
			l.Parent = int(a.U32(unix.IFLA_LINK))
		}
	case "gre", "ip6gre":
		l.GRE = info.Nested(unix.IFLA_INFO_DATA)
	}
	return l, nil
}

// priorityOfZero returns what a VLAN's egress map makes of priority 0.
func priorityOfZero(egressMap []byte) uint8 {
	mappings, _ := netlink.UnmarshalAttributes(egressMap)
	for _, m := range mappings {
		if len(m.Data) == 8 && native.Uint32(m.Data) == 0 {
			return uint8(native.Uint32(m.Data[4:]) & 7)
		}
	}
	return 0
}
