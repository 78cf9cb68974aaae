//go:build linux

package route

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// The kernel joins these on every interface, whether or not a program listens.
var allHosts, allNodes = netip.AddrFrom4([4]byte{224, 0, 0, 1}), netip.IPv6LinkLocalAllNodes()

// hasListener reports whether a hop leads to a group that this host has joined.
// flags are those of its route.
func hasListener(conn host.Netlink, h hop, flags uint32) (bool, error) {
	if !h.dst.IsMulticast() || h.dst == allHosts || h.dst == allNodes {
		return false, nil
	}
	const deliveredLocally = 1 << 31 // RTCF_LOCAL
	joined := flags&deliveredLocally != 0
	if h.dst.Is6() { // whose routes do not tell
		groups, err := rtnl.Dump(conn, unix.RTM_GETMULTICAST, &rtnetlink.AddressMessage{Family: unix.AF_INET6}, nil)
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			return false, fmt.Errorf("listing the host's multicast groups: %w", err)
		}
		for _, m := range groups {
			const linkAt = 4 // in struct ifaddrmsg
			if rtnl.ParseAttrs(m.Data, unix.SizeofIfAddrmsg).Addr(unix.IFA_MULTICAST) == h.dst && int(native.Uint32(m.Data[linkAt:])) == h.link.Index {
				joined = true
			}
		}
	}
	return joined, nil
}
