package header

import (
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var be = binary.BigEndian

const (
	macsSize     = 12
	greFieldSize = 4
	dontFragment = 0x4000 // with it, the identification may stay 0 (RFC 6864)
)

// A layout describes headers whose lengths and checksums are still zero.
type layout struct {
	size            int
	greAt           int
	overlayAt       int // the outer UDP header, or 0
	outer, inner    ipHeader
	pseudoSum       uint16 // without the length
	portSum         uint16
	greChecksum     bool
	overlayChecksum bool
	overlaySum      uint16 // of the outer pseudo-header, without the length
	// offload is what a device needs to finish the frame, or NoOffload if none can.
	offload sendring.Offload
}

type ipHeader struct {
	at      int
	sum     uint16 // of an IPv4 header
	version uint8  // 0 if there is no header
}

// finish adds the payload to the headers in frame, and completes them.
func (l *layout) finish(frame, payload []byte, can sendring.Offload) (n int, used sendring.Offload) {
	n = l.size + len(payload)
	frame = frame[:n]
	if can >= l.offload {
		used = l.offload
	}
	l.inner.finish(frame, used)
	l.outer.finish(frame, used)
	udp, length := frame[l.size-packet.UDPSize:], uint16(packet.UDPSize+len(payload))
	sum := add(l.pseudoSum, length)
	if used == sendring.NoOffload {
		sum = udpChecksum(add(sum, l.portSum), length, payload)
	}
	be.PutUint32(udp[4:], uint32(length)<<16|uint32(sum))
	if l.greChecksum {
		// A datagram and its pseudo-header sum to zero, which saves reading it again.
		headers := packet.Fold(packet.Sum(frame[l.greAt:l.size-packet.UDPSize], 0))
		be.PutUint16(frame[l.greAt+packet.GRESize:], ^add(headers, ^add(l.pseudoSum, length)))
	}
	if l.overlayAt != 0 {
		l.finishOverlay(frame, length)
	}
	copy(frame[l.size:], payload)
	return n, used
}

// finishOverlay completes the outer UDP header, once all the headers after it are complete.
func (l *layout) finishOverlay(frame []byte, innerLength uint16) {
	udp := frame[l.overlayAt:]
	length := uint16(len(udp))
	be.PutUint32(udp[4:], uint32(length)<<16)
	if l.overlayChecksum {
		// As for GRE, the datagram need not be read again.
		headers := packet.Fold(packet.Sum(frame[l.overlayAt:l.size-packet.UDPSize], 0))
		sum := add(add(headers, ^add(l.pseudoSum, innerLength)), add(l.overlaySum, length))
		be.PutUint16(udp[6:], checksumField(sum))
	}
}

func (h *ipHeader) finish(frame []byte, used sendring.Offload) {
	switch ip := frame[h.at:]; h.version {
	case 4:
		be.PutUint16(ip[2:], uint16(len(ip)))
		if used == sendring.NoOffload {
			be.PutUint16(ip[10:], ^add(h.sum, uint16(len(ip))))
		}
	case 6:
		be.PutUint16(ip[4:], uint16(len(ip)-packet.IPv6Size))
	}
}

// add is addition in ones' complement.
func add(a, b uint16) uint16 {
	sum := uint32(a) + uint32(b)
	return uint16(sum + sum>>16)
}

// ipv6Words returns the first bytes of an IPv6 header, for a big-endian store.
func ipv6Words(tos uint8, length uint16, protocol, ttl uint8) uint64 {
	return 6<<60 | uint64(tos)<<52 | uint64(length)<<16 | uint64(protocol)<<8 | uint64(ttl)
}

// putIP appends an IP header to the layout's bytes in b.
func (l *layout) putIP(b []byte, src, dst netip.Addr, protocol, ttl, tos uint8) ipHeader {
	h := ipHeader{at: l.size}
	b = b[l.size:]
	if dst.Is4() {
		be.PutUint64(b, 0x45<<56|uint64(tos)<<48|dontFragment)
		be.PutUint32(b[8:], uint32(ttl)<<24|uint32(protocol)<<16)
		*(*[4]byte)(b[12:]), *(*[4]byte)(b[16:]) = src.As4(), dst.As4()
		h.version, h.sum = 4, packet.Fold(packet.Sum(b[:packet.IPv4Size], 0))
	} else {
		be.PutUint64(b, ipv6Words(tos, 0, protocol, ttl))
		*(*[16]byte)(b[8:]), *(*[16]byte)(b[24:]) = src.As16(), dst.As16()
		h.version = 6
	}
	l.size += ipSize(dst)
	return h
}

// putDatagram appends the innermost IP header and the UDP header.
func (l *layout) putDatagram(b []byte, src, dst netip.AddrPort, ttl, tos uint8) {
	l.inner = l.putIP(b, src.Addr(), dst.Addr(), packet.ProtoUDP, ttl, tos)
	addresses := b[l.size-dst.Addr().BitLen()/4 : l.size]
	l.pseudoSum = packet.Fold(packet.Sum(addresses, packet.SumOf(packet.ProtoUDP)))
	l.portSum = add(src.Port(), dst.Port())
	be.PutUint64(b[l.size:], udpHeader(src.Port(), dst.Port(), 0))
	l.size += packet.UDPSize
}

// putTunnel appends the outer IP header and the tunnel's own headers.
func (l *layout) putTunnel(b []byte, t *Tunnel, ttl uint8, carries uint16) {
	if !t.OverUDP() {
		l.putOuter(b, t, ttl)
		l.putGRE(b, t, carries)
		return
	}
	l.outer = l.putIP(b, t.Local, t.Remote, packet.ProtoUDP, ttl, t.TOS)
	// A card finds VXLAN and Geneve only on ports that its kernel driver has named.
	l.offload = sendring.NoOffload
	addresses := b[l.size-t.Remote.BitLen()/4 : l.size]
	l.overlaySum = packet.Fold(packet.Sum(addresses, packet.SumOf(packet.ProtoUDP)))
	// An IPv6 receiver drops a zero checksum unless it has been told otherwise.
	l.overlayChecksum = t.Checksum || t.Remote.Is6()
	l.overlayAt = l.size
	be.PutUint64(b[l.size:], udpHeader(t.Overlay.SrcPort, t.Overlay.DstPort, 0))
	l.size += packet.UDPSize
	l.putOverlay(b, t, carries)
}

// putOverlay appends a VXLAN or Geneve header.
func (l *layout) putOverlay(b []byte, t *Tunnel, carries uint16) {
	l.size += packet.Tunnels[t.Overlay.Kind].Write(b[l.size:], packet.TunnelHeader{Carries: carries, Key: t.Key})
}

// putWrapping appends all that a Spec's tunnel puts before an IP packet of some type.
func (l *layout) putWrapping(b []byte, t *Tunnel, ttl uint8, etherType uint16) {
	if !t.OverUDP() {
		l.putTunnel(b, t, ttl, etherType)
		return
	}
	l.putTunnel(b, t, ttl, packet.TypeEthernet)
	l.size += copy(b[l.size:], t.Overlay.DstMAC[:])
	l.size += copy(b[l.size:], t.Overlay.SrcMAC[:])
	be.PutUint16(b[l.size:], etherType)
	l.size += 2
}

// putGRE appends a GRE header.
func (l *layout) putGRE(b []byte, t *Tunnel, protocol uint16) {
	l.greAt = l.size
	if t.Checksum {
		l.greChecksum = true
		l.offload = sendring.NoOffload
	}
	l.size += packet.Tunnels[flow.GRE].Write(b[l.size:], packet.TunnelHeader{Carries: protocol, Key: t.Key, HasKey: t.HasKey, HasChecksum: t.Checksum})
}

func (l *layout) putWord(b []byte, word uint32) {
	be.PutUint32(b[l.size:], word)
	l.size += 4
}

func ipSize(a netip.Addr) int {
	if a.Is4() {
		return packet.IPv4Size
	}
	return packet.IPv6Size
}

func etherType(a netip.Addr) uint16 {
	if a.Is4() {
		return packet.TypeIPv4
	}
	return packet.TypeIPv6
}
