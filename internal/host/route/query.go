//go:build linux

package route

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A flow is a pair of endpoints. The source's address may be zero.
type flow struct {
	src, dst netip.AddrPort
	link     string // if set, the interface that it must leave by
}

// flowOf drops the differences between ways of writing one flow.
func flowOf(src, dst netip.AddrPort) flow {
	from := src.Addr().Unmap().WithZone("")
	if from.IsUnspecified() {
		from = netip.Addr{}
	}
	return flow{src: netip.AddrPortFrom(from, src.Port()), dst: netip.AddrPortFrom(dst.Addr().Unmap(), dst.Port())}
}

func (f flow) withoutPorts() flow {
	return flow{netip.AddrPortFrom(f.src.Addr(), 0), netip.AddrPortFrom(f.dst.Addr(), 0), f.link}
}

// A path is how the kernel would send a flow.
type path struct {
	spec       header.Spec // lacks DstMAC if there is a next hop
	maxPayload int
	listened   bool           // by a socket of this host, which only the kernel can serve
	next       host.Neighbour // zero for multicast and broadcast
}

// A hop is the kernel's answer about one IP header.
type hop struct {
	link          *host.Link
	src, dst, via netip.Addr
	broadcast     bool
	listened      bool
	mtu           int
	ttl           uint8
}

// findPath asks the kernel, or says why the port cannot carry the flow.
func (c *config) findPath(conn host.Netlink, f flow) (p path, err error) {
	src, dst := f.src.Addr(), f.dst.Addr()
	switch {
	case !dst.IsValid() || dst.IsUnspecified():
		return p, errors.New("there is no destination address")
	case src.IsValid() && src.Is4() != dst.Is4():
		return p, fmt.Errorf("the source %s is of the other IP version", src)
	case !running(c.physical) || c.physical.Standby:
		return p, fmt.Errorf("%s is down, gone, or on standby in its bond", c.physical.Name)
	}
	zone, err := c.linkIndex(f)
	if err != nil {
		return p, err
	}
	query := rtnl.Attrs{
		unix.RTA_IP_PROTO: {unix.IPPROTO_UDP},
		unix.RTA_SPORT:    be.AppendUint16(nil, f.src.Port()), unix.RTA_DPORT: be.AppendUint16(nil, f.dst.Port()),
	}
	query.SetU32(unix.RTA_OIF, uint32(zone))
	h, err := c.findHop(conn, src, dst.WithZone(""), 0, query)
	if err != nil {
		return p, err
	}
	if f.link != "" && h.link.Index != zone {
		return p, fmt.Errorf("the route leaves by %s, not by %s", h.link.Name, f.link)
	}
	p.spec = header.Spec{Src: netip.AddrPortFrom(h.src, f.src.Port()), Dst: netip.AddrPortFrom(h.dst, f.dst.Port()), TTL: h.ttl}
	p.maxPayload = p.spec.MaxPayload(h.mtu)
	p.listened = h.listened
	if tunnel := h.link; tunnel.GRE != nil {
		if p.spec.Tunnel, h, err = c.findTunnel(conn, tunnel); err != nil {
			return p, fmt.Errorf("the tunnel %s: %w", tunnel.Name, err)
		}
		p.maxPayload = min(p.maxPayload, p.spec.MaxPayload(h.mtu))
	}
	return p, c.addLinkLayer(&p, h)
}

func (c *config) addLinkLayer(p *path, h hop) (err error) {
	if p.spec.VLANs, err = c.tagsFor(h.link); err != nil {
		return err
	}
	if !h.link.Ethernet || !running(h.link) || p.maxPayload < 0 {
		return fmt.Errorf("%s is down, is not Ethernet, or has too small an MTU", h.link.Name)
	}
	p.spec.SrcMAC = h.link.MAC
	switch next := cmp.Or(h.via, h.dst); {
	case h.broadcast:
		p.spec.DstMAC = [6]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	case next.IsMulticast():
		p.spec.DstMAC = packet.MACFor(next, [6]byte{})
	default:
		p.next = host.Neighbour{Link: h.link.Index, Addr: next}
	}
	return nil
}

func (c *config) findHop(conn host.Netlink, src, dst netip.Addr, tos uint8, query rtnl.Attrs) (hop, error) {
	head := &rtnetlink.RouteMessage{Family: rtnl.FamilyOf(dst), DstLength: uint8(dst.BitLen()), Tos: tos}
	query[unix.RTA_DST] = dst.AsSlice()
	if src.IsValid() {
		query[unix.RTA_SRC] = src.AsSlice()
		head.SrcLength = head.DstLength
	}
	reply, err := rtnl.Get(conn, unix.RTM_GETROUTE, head, query)
	switch {
	case errors.Is(err, unix.EINVAL):
		return hop{}, fmt.Errorf("the route to %s is a blackhole, or the source cannot use it: %w", dst, err)
	case err != nil && src.IsValid():
		return hop{}, fmt.Errorf("no route to %s from %s, which must be an address of this host: %w", dst, src, err)
	case err != nil:
		return hop{}, fmt.Errorf("no route to %s: %w", dst, err)
	}
	h, err := c.parseHop(reply, src, dst)
	if err != nil {
		return h, err
	}
	const flagsAt = 8 // in struct rtmsg
	h.listened, err = hasListener(conn, h, native.Uint32(reply[flagsAt:]))
	return h, err
}

func (c *config) parseHop(reply []byte, src, dst netip.Addr) (h hop, err error) {
	var m rtnetlink.RouteMessage
	if err := m.UnmarshalBinary(reply[:min(len(reply), unix.SizeofRtMsg)]); err != nil {
		return h, err
	}
	a := rtnl.ParseAttrs(reply, unix.SizeofRtMsg)
	metrics := a.Nested(unix.RTA_METRICS)
	h = hop{
		link: c.links[int(a.U32(unix.RTA_OIF))], src: cmp.Or(src, a.Addr(unix.RTA_PREFSRC)), dst: dst,
		via: a.Addr(unix.RTA_GATEWAY), broadcast: m.Type == unix.RTN_BROADCAST,
	}
	if via := a[unix.RTA_VIA]; len(via) > 2 { // a family, then a gateway of that family
		h.via, _ = netip.AddrFromSlice(via[2:])
	}
	switch {
	case m.Type == unix.RTN_LOCAL || m.Type == unix.RTN_ANYCAST:
		return h, fmt.Errorf("%s is an address of this host", dst)
	case m.Type != unix.RTN_UNICAST && m.Type != unix.RTN_MULTICAST && !h.broadcast || h.link == nil:
		return h, fmt.Errorf("the route to %s leads to no interface", dst)
	case a.Has(unix.RTA_ENCAP) || a.Has(unix.RTA_MULTIPATH):
		return h, fmt.Errorf("the route to %s has an encapsulation or a choice of hops that only the kernel can apply", dst)
	case dst.Is4() && metrics.U32(unix.RTAX_LOCK)&(1<<unix.RTAX_MTU) != 0:
		return h, fmt.Errorf("the route to %s locks its MTU, so its packets must allow fragmenting", dst)
	case h.src.BitLen() != dst.BitLen() || h.src.IsUnspecified():
		return h, fmt.Errorf("%s has no address from which to send to %s", h.link.Name, dst)
	}
	h.mtu = h.link.MTU
	h.ttl = c.ttl4
	if dst.Is6() {
		h.mtu = h.link.IPv6MTU
		h.ttl = h.link.HopLimit
	}
	h.mtu = min(cmp.Or(int(metrics.U32(unix.RTAX_MTU)), h.mtu), h.link.MTU)
	h.ttl = cmp.Or(uint8(metrics.U32(unix.RTAX_HOPLIMIT)), h.ttl)
	if dst.IsMulticast() {
		h.ttl = 1 // a socket's default
	}
	return h, nil
}
