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
	id, whole, found := t.flowOf(frame, &h, reason == drop.None)
	if !found {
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

// flowOf searches t and then its fallbacks. Without a sound datagram, only a
// rule for a whole tunnel can match.
func (t *Table) flowOf(frame []byte, h *packet.Headers, sound bool) (id uint16, whole, ok bool) {
	for ; t != nil; t = t.fallback {
		if sound {
			if id, ok = t.datagramFlow(frame, h, h.DstPort(frame)); ok {
				return id, false, true
			}
		}
		if s := spaceOf(h.Tunnel, h.Outer.V6); t.whole[s] != nil {
			k := key{tags: tagsOf(0, h.VLAN, h.Key, h.HasKey)}
			k.readAddrs(frame[h.Outer.At:], h.Outer.V6)
			if id, _, ok = t.search(t.whole[s], s, &k, 0); ok {
				return id, true, true
			}
		}
	}
	return 0, false, false
}

func (t *Table) datagramFlow(frame []byte, h *packet.Headers, port uint16) (id uint16, ok bool) {
	s := spaceOf(h.Tunnel, h.Inner.V6)
	if id = t.ports[s].At(port); id < Search {
		return id, true
	}
	k := key{tags: tagsOf(port, h.VLAN, h.Key, h.HasKey)}
	k.readAddrs(frame[h.Inner.At:], h.Inner.V6)
	id, _, ok = t.searchDatagram(s, &k, 0)
	return id, ok
}

// MeantForFlow reports whether a tunnel's frame that Frame refused was meant for a flow.
func (t *Table) MeantForFlow(frame []byte, reason drop.Reason) bool {
	switch reason {
	case drop.NoFlow:
		return false
	case drop.BadIPChecksum, drop.BadUDPChecksum, drop.BadGREChecksum:
		return true // these are checked only once a flow is found
	}
	var h packet.Headers
	h.Parse(frame)
	port, known := h.ClaimedPort(frame)
	for ; known && t != nil; t = t.fallback {
		if _, ok := t.datagramFlow(frame, &h, port); ok {
			return true
		}
	}
	return false
}
