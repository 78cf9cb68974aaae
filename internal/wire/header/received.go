package header

import (
	"encoding/binary"
	"math/bits"
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A socket passes on a payload and its addresses, but no headers. The functions
// here make some up, with no MAC addresses and no UDP checksum.

var le = binary.LittleEndian

// The sizes of a received datagram's made-up headers.
const (
	Received4Size = bareSize
	Received6Size = packet.EthernetSize + packet.IPv6Size + packet.UDPSize
)

// PutReceived4 takes addresses as little-endian loads read them.
func PutReceived4(h *[Received4Size]byte, src, dst uint32, srcPort, dstPort uint16, payloadLen int) {
	const versionAndSize, ttlAndProtocol = 0x45, DefaultTTL | packet.ProtoUDP<<8
	udpLen := uint16(packet.UDPSize + payloadLen)
	first := versionAndSize | packet.SumOf(packet.IPv4Size+udpLen)<<16
	sum := bits.ReverseBytes16(^packet.Fold(first + ttlAndProtocol + uint64(src) + uint64(dst)))
	le.PutUint64(h[0:], 0)
	be.PutUint64(h[6:], packet.TypeIPv4)
	le.PutUint64(h[bareIPAt:], first)
	le.PutUint64(h[bareIPAt+8:], ttlAndProtocol|uint64(sum)<<16|uint64(src)<<32)
	le.PutUint32(h[bareIPAt+16:], dst)
	be.PutUint64(h[bareUDPAt:], udpHeader(srcPort, dstPort, udpLen))
}

// PutReceived6 is PutReceived4 for IPv6.
func PutReceived6(h *[Received6Size]byte, src, dst *[16]byte, srcPort, dstPort uint16, payloadLen int) {
	udpLen := uint16(packet.UDPSize + payloadLen)
	le.PutUint64(h[0:], 0)
	be.PutUint64(h[6:], packet.TypeIPv6)
	PutIPv6((*[packet.IPv6Size]byte)(h[packet.EthernetSize:]), src, dst, packet.ProtoUDP, udpLen)
	be.PutUint64(h[Received6Size-packet.UDPSize:], udpHeader(srcPort, dstPort, udpLen))
}

// PutReceived writes the headers of either family at the start of b, and returns their size.
func PutReceived(b []byte, src, dst netip.AddrPort, payloadLen int) int {
	from, to := src.Addr().As16(), dst.Addr().As16()
	if dst.Addr().Is4() {
		PutReceived4((*[Received4Size]byte)(b), le.Uint32(from[12:]), le.Uint32(to[12:]), src.Port(), dst.Port(), payloadLen)
		return Received4Size
	}
	PutReceived6((*[Received6Size]byte)(b), &from, &to, src.Port(), dst.Port(), payloadLen)
	return Received6Size
}

// PutIPv6 writes an IPv6 header with the default hop limit.
func PutIPv6(h *[packet.IPv6Size]byte, src, dst *[16]byte, protocol uint8, length uint16) {
	be.PutUint64(h[:], ipv6Words(0, length, protocol, DefaultTTL))
	*(*[16]byte)(h[8:]) = *src
	*(*[16]byte)(h[24:]) = *dst
}

// PutEthernet writes a header that ends where room does, and returns its size.
// It has a tag unless vlan is 0.
func PutEthernet(room []byte, vlan, etherType uint16) int {
	size := packet.EthernetSize
	if vlan != 0 {
		size += packet.TagSize
	}
	h := room[len(room)-size:]
	clear(h)
	if vlan != 0 {
		be.PutUint32(h[macsSize:], packet.TypeVLAN<<16|uint32(vlan))
	}
	be.PutUint16(h[size-2:], etherType)
	return size
}

// ResizeReceived makes made-up headers fit a payload of another size. Datagrams
// that the kernel coalesced come with those of the first.
func ResizeReceived(head []byte, payloadLen int) {
	if vlan := packet.FirstVLAN(head); vlan != 0 {
		ethernet := head[:packet.EthernetSize+packet.TagSize]
		ResizeReceived(head[packet.TagSize:], payloadLen)
		PutEthernet(ethernet, vlan, packet.TypeOfIP(head[len(ethernet):]))
		return
	}
	ip, udp := head[packet.EthernetSize:], head[len(head)-packet.UDPSize:]
	srcPort, dstPort := be.Uint16(udp), be.Uint16(udp[2:])
	ttl, class := packet.TTLAndClass(ip)
	if len(head) == Received4Size {
		PutReceived4((*[Received4Size]byte)(head), le.Uint32(ip[12:]), le.Uint32(ip[16:]), srcPort, dstPort, payloadLen)
	} else {
		PutReceived6((*[Received6Size]byte)(head), (*[16]byte)(ip[8:]), (*[16]byte)(ip[24:]), srcPort, dstPort, payloadLen)
	}
	MarkReceived(ip, ttl, class)
}

// MarkReceived sets the TTL and the traffic class of a made-up IP header.
func MarkReceived(ip []byte, ttl, class uint8) {
	if packet.TypeOfIP(ip) == packet.TypeIPv6 {
		be.PutUint16(ip, 6<<12|uint16(class)<<4)
		ip[7] = ttl
		return
	}
	ip[1] = class
	ip[8] = ttl
	clear(ip[10:12])
	be.PutUint16(ip[10:], ^packet.Fold(packet.Sum(ip[:packet.IPv4Size], 0)))
}

// CompleteReceived gives a datagram with made-up headers its true lengths and its
// UDP checksum.
func CompleteReceived(frame []byte) {
	size, addressesSize := Received4Size, 2*4
	tagSize := 0
	if packet.FirstVLAN(frame) != 0 {
		tagSize = packet.TagSize
	}
	if packet.TypeOfIP(frame[packet.EthernetSize+tagSize:]) == packet.TypeIPv6 {
		size, addressesSize = Received6Size, 2*16
	}
	size += tagSize
	ResizeReceived(frame[:size], len(frame)-size)
	udpAt := size - packet.UDPSize
	putUDPChecksum(frame[udpAt:], packet.Sum(frame[udpAt-addressesSize:udpAt], 0))
}
