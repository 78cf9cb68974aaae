package socket

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// A binding is what a socket is bound to. It is always of one family.
type binding struct {
	addr netip.Addr
	port uint16
	gre  bool // a raw socket, with an unspecified address and no port
}

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

func unspecified(v6 bool) netip.Addr {
	if v6 {
		return netip.IPv6Unspecified()
	}
	return netip.IPv4Unspecified()
}

func (b binding) String() string {
	if b.gre {
		return "GRE to " + b.addr.String()
	}
	return "UDP " + netip.AddrPortFrom(b.addr, b.port).String()
}

// wildcard returns the binding for every address of b's family.
func (b binding) wildcard() binding { return binding{unspecified(b.addr.Is6()), b.port, b.gre} }

// bindings returns those that a rule's packets arrive at.
func (d *Device) bindings(r flow.Rule) (list []binding) {
	outer, gre := r, false
	if r.Tunnel != flow.NoTunnel {
		outer = flow.Rule{Port: r.TunnelPort()}
		gre = outer.Port == 0
		if r.Everything { // otherwise it speaks only of the inner packet
			outer.Src = r.Src
		}
	}
	if outer.AnyPort {
		return nil
	}
	for _, addr := range d.bindAddresses(outer) {
		for port := int(outer.Port); port <= int(max(outer.Port, outer.LastPort)); port++ {
			list = append(list, binding{addr, uint16(port), gre})
		}
	}
	return list
}

func (d *Device) bindAddresses(r flow.Rule) (addrs []netip.Addr) {
	if r.Addr.IsValid() {
		return []netip.Addr{r.Addr}
	}
	for _, v6 := range []bool{false, true} {
		if backend.InFamily(v6, r.Src.Addr()) && (!v6 || d.ipv6 || r.Src.IsValid()) {
			addrs = append(addrs, unspecified(v6))
		}
	}
	return addrs
}

func (b binding) specific() bool { return !b.addr.IsUnspecified() }

// isBroadcast asks the routing table: connecting sends nothing, and is refused
// for a broadcast address unless the socket has SO_BROADCAST.
func isBroadcast(addr netip.Addr) bool {
	if addr == limitedBroadcast {
		return true
	}
	if !addr.Is4() || addr.IsUnspecified() || addr.IsMulticast() {
		return false
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false // the caller is about to meet the same error
	}
	defer unix.Close(fd)
	return unix.Connect(fd, &unix.SockaddrInet4{Addr: addr.As4()}) == unix.EACCES
}

// needsZone reports whether an address means something only on a given link.
func needsZone(a netip.Addr) bool {
	return a.Is6() && (a.IsLinkLocalUnicast() || a.IsLinkLocalMulticast() || a.IsInterfaceLocalMulticast())
}
