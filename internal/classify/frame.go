package classify

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Frame gives the verdict on a frame in mapped memory. If that is drop.None, it
// fills in d, all but the stamp. Faster paths must agree with it.
func (t *Table) Frame(frame []byte, trust packet.Trust, d *packet.Desc) drop.Reason {
	var h packet.Headers
	reason := h.Parse(frame)
	var id uint16
	var found, whole bool
	if reason == drop.None {
		id, found = t.findDatagram(frame, &h)
	}
	if tunnel := tunnelOf[h.Encap]; !found && len(t.whole[tunnel]) > 0 {
		id, whole = first(t.whole[tunnel], datagramOf(frame, &h, &h.Outer, &Datagram{}))
	}
	if !found && !whole {
		if t.fallback != nil {
			return t.fallback.Frame(frame, trust, d)
		}
		if reason == drop.None {
			return drop.NoFlow
		}
		return reason
	}
	if h.Encap != packet.Plain {
		if r := h.VerifyTunnel(frame, trust); r != drop.None {
			return r
		}
	}
	if reason == drop.None {
		reason = h.VerifyDatagram(frame, trust)
	}
	ipAt, udpAt, payloadAt, payloadLen := h.Inner.At, h.Inner.Next, h.Inner.Next+packet.UDPSize, h.PayloadLen
	if reason != drop.None {
		if !whole {
			return reason
		}
		// A mirror's broken packets are of interest too, but not as datagrams.
		udpAt, payloadAt, payloadLen = 0, h.CarriedAt, h.Outer.End-h.CarriedAt
		if ipAt == 0 {
			ipAt = h.Outer.At
		}
	}
	d.Frame, d.IPAt, d.UDPAt = mem.Addr(frame), uint16(ipAt), uint16(udpAt)
	d.PayloadAt, d.PayloadLen = uint32(payloadAt), uint16(payloadLen)
	d.Trailer = uint16(min(len(frame)-payloadAt-payloadLen, 0xffff))
	d.Flow, d.Encap, d.Flags = id, h.Encap, 0
	return drop.None
}

func (t *Table) findDatagram(frame []byte, h *packet.Headers) (id uint16, ok bool) {
	port := h.DstPort(frame)
	if id, ok = t.byPort(tunnelOf[h.Encap], port); ok { // before the addresses are read
		return id, true
	}
	return t.Find(datagramOf(frame, h, &h.Inner, &Datagram{Port: port}))
}

func datagramOf(frame []byte, h *packet.Headers, ip *packet.IP, d *Datagram) *Datagram {
	d.Src, d.Dst = ip.Src(frame), ip.Dst(frame)
	d.Tunnel, d.VLAN, d.Key, d.HasKey = tunnelOf[h.Encap], h.VLAN, h.Key, h.HasKey
	return d
}
