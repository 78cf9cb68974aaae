package socket

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// takeGRE classifies a raw socket's messages. They are copies of all the GRE
// that the host receives, so what no flow names is no loss, and is not counted.
func (r *reader) takeGRE(b *backend.Burst, others *classify.Table) (taken int) {
	links := r.device.links.Load()
	trust := r.device.cfg.Trust | packet.TrustUnfinished
	for ; r.next < r.count; r.next++ {
		var arrival mmsg.Arrival
		r.inbox.Arrival(r.next, &arrival)
		link := links.arrivals[arrival.Link]
		rules := others
		if r != r.device.leftovers { // whose rules have left the interfaces' tables
			rules = link.rulesOr(others)
		}
		slot, size := &r.slots[r.next], r.inbox.Len(r.next)
		ipAt, etherType := headroom, uint16(packet.TypeIPv4)
		if r.from.addr.Is6() { // only an IPv4 raw socket passes the IP header on
			ipAt, etherType = headroom-packet.IPv6Size, packet.TypeIPv6
			putIPv6((*[packet.IPv6Size]byte)(slot[ipAt:]), r.inbox.From(r.next).Addr6(), &arrival.Dst6, packet.ProtoGRE, uint16(size))
		}
		frame := slot[ipAt-putEthernet(slot[:ipAt], link.vlan, etherType) : headroom+size]
		d := &b.Descs[b.N]
		if reason := rules.Frame(frame, trust, d); reason == drop.None {
			d.Stamp, d.Flags = 0, packet.ViaKernel
			b.Commit()
		} else if reason != drop.NoFlow && named(rules, frame, reason) {
			b.Drops[reason]++
		} else {
			continue
		}
		taken++
	}
	return taken
}

// named reports whether a frame that was refused was meant for a flow.
func named(rules *classify.Table, frame []byte, reason drop.Reason) bool {
	switch reason {
	case drop.BadIPChecksum, drop.BadUDPChecksum, drop.BadGREChecksum:
		return true // these are checked only once a flow is found
	}
	var h packet.Headers
	h.Parse(frame)
	ip := &h.Inner
	if h.Encap == packet.Plain || ip.At == 0 {
		return false
	}
	// Of a fragmented datagram, only the first piece has the port.
	udpAt, protocol, offset := ip.Next, ip.Protocol, uint16(0)
	if !ip.V6 {
		offset = be.Uint16(frame[ip.At+6:]) & 0x1fff
	} else if protocol == packet.ProtoFragment && udpAt+8 <= len(frame) {
		udpAt, protocol, offset = udpAt+8, frame[udpAt], be.Uint16(frame[udpAt+2:])>>3
	}
	if protocol != packet.ProtoUDP || offset != 0 || udpAt+4 > len(frame) {
		return false
	}
	d := classify.Datagram{
		Src: ip.Src(frame), Dst: ip.Dst(frame), Port: be.Uint16(frame[udpAt+2:]),
		Tunnel: flow.GRE, VLAN: h.VLAN, Key: h.Key, HasKey: h.HasKey,
	}
	if h.Encap == packet.ERSPAN {
		d.Tunnel = flow.ERSPAN
	}
	_, found := rules.Find(&d)
	return found
}
