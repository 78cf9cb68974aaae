package header

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Keep names what a forwarded datagram takes from the received one, rather than
// from its template.
type Keep uint8

// What can be kept.
const (
	KeepSource Keep = 1 << iota // the address and the port
	KeepDSCP
	// MayFragment clears IPv4's DF bit, and gives the packet an identification.
	MayFragment
)

const dscpMask = 0xfc // of a TOS byte or traffic class

// CanKeepSource reports whether a packet has a source that t's datagrams could bear.
func (t *Template) CanKeepSource(d *packet.Desc) bool {
	if d.UDPAt == 0 {
		return false
	}
	src := d.Src().Addr()
	return src.Is4() == (t.layout.inner.version == 4) && isHost(src) && !src.Is4In6()
}

// tosOf returns a datagram's TOS byte or traffic class, and 0 for any other packet.
func tosOf(d *packet.Desc) uint8 {
	if d.UDPAt == 0 {
		return 0
	}
	ip := d.Head()[d.IPAt:]
	if ip[0]>>4 == 4 {
		return ip[1]
	}
	return uint8(be.Uint16(ip) >> 4)
}

// Forward is Write for a received packet's payload. The frame may lie over the
// packet's headers, if that leaves the payload in its place.
func (t *Template) Forward(frame []byte, d *packet.Desc, keep Keep, id uint16, can sendring.Offload) (n int, used sendring.Offload) {
	if keep == 0 {
		return t.Write(frame, d.Payload(), can)
	}
	own := *t
	if keep&KeepDSCP != 0 {
		own.setTOS(tosOf(d) & dscpMask)
	}
	if h := &own.layout.inner; keep&MayFragment != 0 && h.version == 4 {
		be.PutUint32(own.head[h.at+4:], uint32(id)<<16)
		h.sum = add(add(h.sum, ^uint16(dontFragment)), id)
	}
	if keep&KeepSource != 0 {
		own.setSource(d)
	}
	return own.Write(frame, d.Payload(), can)
}

func (t *Template) setTOS(tos uint8) {
	h := &t.layout.inner
	ip := t.head[h.at:]
	if h.version == 6 {
		be.PutUint16(ip, 6<<12|uint16(tos)<<4)
		return
	}
	h.sum = add(add(h.sum, ^uint16(ip[1])), uint16(tos))
	ip[1] = tos
}

func (t *Template) setSource(d *packet.Desc) {
	l := &t.layout
	ip, udp := t.head[l.inner.at:], t.head[l.size-packet.UDPSize:]
	from := d.Frame + uintptr(d.IPAt)
	addresses := ip[8:packet.IPv6Size]
	if l.inner.version == 4 {
		addresses = ip[12:packet.IPv4Size]
		*(*[4]byte)(addresses) = *mem.At[[4]byte](from + 12)
		l.inner.sum = packet.Fold(packet.Sum(ip[:packet.IPv4Size], 0))
	} else {
		*(*[16]byte)(addresses) = *mem.At[[16]byte](from + 8)
	}
	*(*[2]byte)(udp) = *mem.At[[2]byte](d.Frame + uintptr(d.UDPAt))
	l.pseudoSum = packet.Fold(packet.Sum(addresses, packet.SumOf(packet.ProtoUDP)))
	l.portSum = add(be.Uint16(udp), be.Uint16(udp[2:]))
}
