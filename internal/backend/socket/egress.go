package socket

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"
)

// errNoRoute is the error for an address that the routing table leads nowhere.
var errNoRoute = errors.New("no route")

// linkTo asks the kernel by which interface it would send to an address. The
// answer holds until the next change to Routes or Links.
func linkTo(addr netip.Addr) (index int, err error) {
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return 0, fmt.Errorf("looking up the route to %v: %w", addr, err)
	}
	defer conn.Close()
	request := rtnetlink.RouteMessage{Family: unix.AF_INET6, DstLength: uint8(addr.BitLen())}
	request.Attributes.Dst = addr.AsSlice()
	if addr.Is4() {
		request.Family = unix.AF_INET
	}
	routes, err := conn.Route.Get(&request)
	switch {
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH), err == nil && len(routes) == 0:
		return 0, fmt.Errorf("%w to %v", errNoRoute, addr)
	case err != nil:
		return 0, fmt.Errorf("looking up the route to %v: %w", addr, err)
	}
	return int(routes[0].Attributes.OutIface), nil
}
