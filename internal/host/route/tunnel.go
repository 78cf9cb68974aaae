package route

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// IFLA_GRE_* of linux/if_tunnel.h.
const (
	greLink       = 1
	greOutFlags   = 3
	greOutKey     = 5
	greLocal      = 6
	greRemote     = 7
	greTTL        = 8
	greTOS        = 9
	grePathMTU    = 10
	greEncapLimit = 11
	greFlowInfo   = 12
	greFlags      = 13
	greEncapType  = 14
	greExternal   = 18
	greIgnoreDF   = 19
	greMark       = 20
)

// IP6_TNL_F_* of linux/ip6_tunnel.h.
const (
	noEncapLimit    = 0x1
	inheritsClass   = 0x2
	inheritsMark    = 0x20
	flowLabelMask   = 0xfffff
	inheritsTOS     = 0x1 // in an IPv4 tunnel's TOS
	congestionField = 0x3
)

// findTunnel returns a GRE device's headers, and the route of its outer packets.
func (c *config) findTunnel(conn host.Netlink, l *link) (t header.Tunnel, h hop, err error) {
	if t, err = tunnelOf(l); err != nil {
		return t, h, err
	}
	if c.rulesSeeGRE {
		return t, h, errors.New("a policy rule selects GRE, so only the kernel can route it")
	}
	query := attrs{}
	query.setU32(unix.RTA_OIF, l.gre.u32(greLink))
	if t.Remote.Is4() || l.gre.u32(greFlags)&inheritsMark == 0 {
		query.setU32(unix.RTA_MARK, l.gre.u32(greMark))
	}
	h, err = c.findHop(conn, t.Local, t.Remote, t.TOS, query)
	t.Local = h.src
	return t, h, err
}

// tunnelOf follows ip_tunnel_xmit and ip6_tnl_xmit. What a tunnel inherits from
// a datagram of ours is 0, except for the TTL.
func tunnelOf(l *link) (header.Tunnel, error) {
	a := l.gre
	flags, flowInfo := be.Uint16(a.bytes(greOutFlags, 0, 2)), be.Uint32(a.bytes(greFlowInfo, 0, 4))
	t := header.Tunnel{
		Local: a.addr(greLocal), Remote: a.addr(greRemote), TTL: a.u8(greTTL),
		Checksum: flags&packet.GREHasChecksum != 0, HasKey: flags&packet.GREHasKey != 0, Key: be.Uint32(a.bytes(greOutKey, 0, 4)),
	}
	if t.Local.IsUnspecified() {
		t.Local = netip.Addr{}
	}
	if t.Remote.Is6() {
		t.HasEncapLimit, t.EncapLimit = a.u32(greFlags)&noEncapLimit == 0, a.u8(greEncapLimit)
		if a.u32(greFlags)&inheritsClass == 0 {
			t.TOS = uint8(flowInfo>>20) &^ congestionField
		}
	} else if tos := a.u8(greTOS); tos&inheritsTOS == 0 {
		t.TOS = tos &^ congestionField
	}
	switch {
	case !l.running:
		return t, errors.New("it is down")
	case l.foreign:
		return t, errors.New("it sends in another network namespace")
	case a.has(greExternal) || !t.Remote.IsValid() || t.Remote.IsUnspecified() || t.Remote.IsMulticast():
		return t, errors.New("it has no single remote address")
	case flags&^(packet.GREHasChecksum|packet.GREHasKey) != 0:
		return t, errors.New("it numbers its packets, which only the kernel can do")
	case native.Uint16(a.bytes(greEncapType, 0, 2)) != 0:
		return t, errors.New("it wraps GRE in UDP, which only the kernel can do")
	case t.Remote.Is4() && (a.u8(grePathMTU) == 0 || a.u8(greIgnoreDF) != 0):
		return t, errors.New("it allows fragmenting (nopmtudisc), which only the kernel can do")
	case flowInfo&flowLabelMask != 0:
		return t, errors.New("it sets a flow label, which only the kernel can do")
	}
	return t, nil
}
