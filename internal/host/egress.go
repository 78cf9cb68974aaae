//go:build linux

package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// ErrNoRoute is the error for an address that the routing table leads nowhere.
var ErrNoRoute = errors.New("no route")

// LinkTo asks the kernel by which interface it would send to an address. The
// answer holds until the next change to Routes.
func LinkTo(addr netip.Addr) (index int, err error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return 0, fmt.Errorf("looking up the route to %v: %w", addr, err)
	}
	defer conn.Close()
	head := &rtnetlink.RouteMessage{Family: rtnl.FamilyOf(addr), DstLength: uint8(addr.BitLen())}
	reply, err := rtnl.Get(conn, unix.RTM_GETROUTE, head, rtnl.Attrs{unix.RTA_DST: addr.AsSlice()})
	switch {
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH):
		return 0, fmt.Errorf("%w to %v", ErrNoRoute, addr)
	case err != nil:
		return 0, fmt.Errorf("looking up the route to %v: %w", addr, err)
	}
	return int(rtnl.ParseAttrs(reply, unix.SizeofRtMsg).U32(unix.RTA_OIF)), nil
}
