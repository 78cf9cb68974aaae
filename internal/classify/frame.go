package classify

import (
	"cmp"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Frame gives the verdict on a frame in mapped memory. If that is drop.None, it
// fills in d, all but the stamp. Faster paths must agree with it.
func (t *Table) Frame(frame []byte, trust packet.Trust, d *packet.Desc) drop.Reason {
	return t.verdict(frame, trust, 0, d)
}

// FrameOnSocket is Frame for a datagram that a UDP socket received on a port that
// opens a tunnel, with made-up headers before it. Their UDP checksum must be 0.
// As in FindOnSocket, plain multicast goes only to a rule that names the group.
func (t *Table) FrameOnSocket(frame []byte, trust packet.Trust, d *packet.Desc) drop.Reason {
	return t.verdict(frame, trust, packet.ViaKernel, d)
}

func (t *Table) verdict(frame []byte, trust packet.Trust, flags packet.Flags, d *packet.Desc) drop.Reason {
	var h packet.Headers
	m, reason := t.match(frame, &h, flags)
	if !m.found {
		return cmp.Or(reason, drop.NoFlow)
	}
	if h.Encap == packet.Plain && flags&packet.ViaKernel != 0 {
		trust = packet.TrustAll // the kernel has checked it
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
		if !m.whole {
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
	d.Flow, d.Encap, d.Flags = m.flow, h.Encap, flags
	return drop.None
}

// A hit is the outcome of a search.
type hit struct {
	flow         uint16
	found, whole bool
}

// match searches t and then its fallbacks. It leaves in h the headers as the rule
// that it found reads them, and says why they hold no sound datagram.
func (t *Table) match(frame []byte, h *packet.Headers, flags packet.Flags) (hit, drop.Reason) {
	reason := h.Parse(frame)
	plain := reason == drop.None && h.Encap == packet.Plain
	var needs class
	if plain && flags&packet.ViaKernel != 0 {
		needs = classIf(h.Inner.Dst(frame).IsMulticast(), byDst)
	}
	refusal := reason
	for ; t != nil; t = t.fallback {
		if plain && len(t.overUDP) > 0 {
			m, why := t.matchOverUDP(frame, h)
			if m.found {
				return m, why
			}
			refusal = cmp.Or(refusal, why)
		}
		if m := t.matchHeaders(frame, h, reason == drop.None, needs); m.found {
			return m, reason
		}
	}
	return hit{}, refusal
}

// matchOverUDP opens a plain datagram as each tunnel that a rule names on its port.
// It changes h only if one of those rules takes it.
func (t *Table) matchOverUDP(frame []byte, h *packet.Headers) (m hit, reason drop.Reason) {
	port, plain := h.DstPort(frame), *h
	sets, opened := t.tunnelsOn(portRange{port, port}), false
	for i := range sets {
		why := h.Open(frame, sets[i].tunnel)
		if h.Tunnel != flow.NoTunnel {
			if m = t.matchHeaders(frame, h, why == drop.None, 0); m.found {
				return m, why
			}
		}
		if !opened {
			reason = why
			opened = h.Tunnel != flow.NoTunnel
		}
		*h = plain
	}
	return hit{}, reason
}

// matchHeaders ignores a fallback. Without a sound datagram, only a rule for a
// whole tunnel can match.
func (t *Table) matchHeaders(frame []byte, h *packet.Headers, sound bool, needs class) (m hit) {
	if sound {
		if m.flow, m.found = t.datagramFlow(frame, h, h.DstPort(frame), needs); m.found {
			return m
		}
	}
	if list := t.rulesOf(carrier{h.OuterPort, h.Tunnel}).whole[familyIndex(h.Outer.V6)]; list != nil {
		k := key{tags: tagsOf(h.VLAN, h.Key, h.HasKey)}
		k.readAddrs(frame[h.Outer.At:], h.Outer.V6)
		m.flow, _, m.found = t.search(list, &k, h.Outer.V6, 0)
		m.whole = true
	}
	return m
}

func (t *Table) datagramFlow(frame []byte, h *packet.Headers, port uint16, needs class) (id uint16, ok bool) {
	ports := t.rulesOf(carrier{h.OuterPort, h.Tunnel}).ports[familyIndex(h.Inner.V6)]
	if id = ports.At(port); id < Search && needs == 0 {
		return id, true
	}
	k := key{tags: tagsOf(h.VLAN, h.Key, h.HasKey)}
	k.readAddrs(frame[h.Inner.At:], h.Inner.V6)
	id, _, ok = t.search(ports.groupsAt(port), &k, h.Inner.V6, needs)
	return id, ok
}

// FlowOf returns the flow that t would give to a packet that was delivered, perhaps
// by another table. It reads the packet's tunnel as that table did.
func (t *Table) FlowOf(d *packet.Desc) (id uint16, ok bool) {
	if d.Encap == packet.Plain {
		dst := d.Dst()
		datagram := Datagram{Src: d.Src().Addr(), Dst: dst.Addr(), Port: dst.Port(), VLAN: packet.FirstVLAN(d.Head())}
		if d.Flags&packet.ViaKernel != 0 {
			return t.FindOnSocket(&datagram)
		}
		return t.Find(&datagram)
	}
	var h packet.Headers
	frame := h.Reparse(d)
	for ; t != nil && h.Tunnel != flow.NoTunnel; t = t.fallback {
		if m := t.matchHeaders(frame, &h, d.UDPAt != 0 && h.Inner.Next == int(d.UDPAt), 0); m.found {
			return m.flow, true
		}
	}
	return 0, false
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
	if h.Parse(frame) == drop.None && h.Encap == packet.Plain {
		if kind := t.Opens(h.DstPort(frame)); kind != flow.NoTunnel {
			h.Open(frame, kind)
		}
	}
	port, known := h.ClaimedPort(frame)
	for ; known && t != nil; t = t.fallback {
		if _, ok := t.datagramFlow(frame, &h, port, 0); ok {
			return true
		}
	}
	return false
}
