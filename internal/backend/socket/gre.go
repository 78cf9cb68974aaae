package socket

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// takeGRE classifies a raw socket's messages. They are copies of all the GRE
// that the host receives, so what no flow names is no loss, and is not counted.
func (r *reader) takeGRE(b *backend.Burst, others *classify.Table) (taken int) {
	links := r.device.links.Load()
	trust := r.device.cfg.Trust | packet.TrustUnfinished
	for ; r.next < r.count; r.next++ {
		arrival := mmsg.Arrival{TTL: header.DefaultTTL}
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
			header.PutIPv6((*[packet.IPv6Size]byte)(slot[ipAt:]), r.inbox.From(r.next).Addr6(), &arrival.Dst6, packet.ProtoGRE, uint16(size))
			header.MarkReceived(slot[ipAt:], arrival.TTL, arrival.TrafficClass)
		}
		frame := slot[ipAt-header.PutEthernet(slot[:ipAt], link.vlan, etherType) : headroom+size]
		d := &b.Descs[b.N]
		if reason := rules.Frame(frame, trust, d); reason == drop.None {
			d.Stamp, d.Flags = arrival.UnixNano, packet.ViaKernel|link.flags
			d.SetLink(arrival.Link)
			b.Commit()
		} else if reason != drop.NoFlow && rules.MeantForFlow(frame, reason) {
			b.Refuse(reason, frame, arrival.UnixNano, packet.ViaKernel|link.flags)
		} else {
			continue
		}
		taken++
	}
	return taken
}
