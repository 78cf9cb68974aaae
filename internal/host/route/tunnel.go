//go:build linux

package route

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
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
func (c *config) findTunnel(conn host.Netlink, l *host.Link) (t header.Tunnel, h hop, err error) {
	if t, err = tunnelOf(l); err != nil {
		return t, h, err
	}
	if c.rulesSeeGRE {
		return t, h, errors.New("a policy rule selects GRE, so only the kernel can route it")
	}
	query := rtnl.Attrs{}
	query.SetU32(unix.RTA_OIF, l.GRE.U32(greLink))
	if t.Remote.Is4() || l.GRE.U32(greFlags)&inheritsMark == 0 {
		query.SetU32(unix.RTA_MARK, l.GRE.U32(greMark))
	}
	h, err = c.findHop(conn, t.Local, t.Remote, t.TOS, query)
	t.Local = h.src
	return t, h, err
}

// tunnelOf follows ip_tunnel_xmit and ip6_tnl_xmit. What a tunnel inherits from
// a datagram of ours is 0, except for the TTL.
func tunnelOf(l *host.Link) (header.Tunnel, error) {
	a := l.GRE
	flags, flowInfo := be.Uint16(a.Bytes(greOutFlags, 0, 2)), be.Uint32(a.Bytes(greFlowInfo, 0, 4))
	t := header.Tunnel{
		Local: a.Addr(greLocal), Remote: a.Addr(greRemote), TTL: a.U8(greTTL),
		Checksum: flags&packet.GREHasChecksum != 0, HasKey: flags&packet.GREHasKey != 0, Key: be.Uint32(a.Bytes(greOutKey, 0, 4)),
	}
	if t.Local.IsUnspecified() {
		t.Local = netip.Addr{}
	}
	if t.Remote.Is6() {
		t.HasEncapLimit, t.EncapLimit = a.U32(greFlags)&noEncapLimit == 0, a.U8(greEncapLimit)
		if a.U32(greFlags)&inheritsClass == 0 {
			t.TOS = uint8(flowInfo>>20) &^ congestionField
		}
	} else if tos := a.U8(greTOS); tos&inheritsTOS == 0 {
		t.TOS = tos &^ congestionField
	}
	switch {
	case !running(l):
		return t, errors.New("it is down")
	case l.Foreign:
		return t, errors.New("it sends in another network namespace")
	case a.Has(greExternal) || !t.Remote.IsValid() || t.Remote.IsUnspecified() || t.Remote.IsMulticast():
		return t, errors.New("it has no single remote address")
	case flags&^(packet.GREHasChecksum|packet.GREHasKey) != 0:
		return t, errors.New("it numbers its packets, which only the kernel can do")
	case native.Uint16(a.Bytes(greEncapType, 0, 2)) != 0:
		return t, errors.New("it wraps GRE in UDP, which only the kernel can do")
	case t.Remote.Is4() && (a.U8(grePathMTU) == 0 || a.U8(greIgnoreDF) != 0):
		return t, errors.New("it allows fragmenting (nopmtudisc), which only the kernel can do")
	case flowInfo&flowLabelMask != 0:
		return t, errors.New("it sets a flow label, which only the kernel can do")
	}
	return t, nil
}
