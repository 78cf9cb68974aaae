package socket

import (
	"encoding/binary"
	"math/bits"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le, be = binary.LittleEndian, binary.BigEndian

// The sizes of made-up headers. They have no MAC addresses and no UDP checksum.
const (
	head4Size = packet.EthernetSize + packet.IPv4Size + packet.UDPSize
	head6Size = packet.EthernetSize + packet.IPv6Size + packet.UDPSize
)

const hopLimit = 64

// putHead4 takes addresses as little-endian loads read them.
func putHead4(h *[head4Size]byte, src, dst uint32, srcPort, dstPort uint16, payloadLen int) {
	const versionAndSize, hopsAndProtocol = 0x45, hopLimit | packet.ProtoUDP<<8
	udpLen := uint16(packet.UDPSize + payloadLen)
	first := versionAndSize | packet.SumOf(packet.IPv4Size+udpLen)<<16
	sum := bits.ReverseBytes16(^packet.Fold(first + hopsAndProtocol + uint64(src) + uint64(dst)))
	le.PutUint64(h[0:], 0)
	be.PutUint64(h[6:], packet.TypeIPv4)
	le.PutUint64(h[14:], first)
	le.PutUint64(h[22:], hopsAndProtocol|uint64(sum)<<16|uint64(src)<<32)
	le.PutUint32(h[30:], dst)
	be.PutUint64(h[34:], udpHeader(srcPort, dstPort, udpLen))
}

func putHead6(h *[head6Size]byte, src, dst *[16]byte, srcPort, dstPort uint16, payloadLen int) {
	udpLen := uint16(packet.UDPSize + payloadLen)
	le.PutUint64(h[0:], 0)
	be.PutUint64(h[6:], packet.TypeIPv6)
	putIPv6((*[packet.IPv6Size]byte)(h[packet.EthernetSize:]), src, dst, packet.ProtoUDP, udpLen)
	be.PutUint64(h[head6Size-packet.UDPSize:], udpHeader(srcPort, dstPort, udpLen))
}

func putIPv6(h *[packet.IPv6Size]byte, src, dst *[16]byte, protocol uint8, length uint16) {
	be.PutUint64(h[:], 6<<60|uint64(length)<<16|uint64(protocol)<<8|hopLimit)
	*(*[16]byte)(h[8:]), *(*[16]byte)(h[24:]) = *src, *dst
}

func udpHeader(srcPort, dstPort, length uint16) uint64 {
	return uint64(srcPort)<<48 | uint64(dstPort)<<32 | uint64(length)<<16
}

// setLengths makes made-up headers fit a payload of another size.
func setLengths(head []byte, payloadLen int) {
	udp := head[len(head)-packet.UDPSize:]
	srcPort, dstPort := be.Uint16(udp), be.Uint16(udp[2:])
	if ip := head[packet.EthernetSize:]; len(head) == head4Size {
		putHead4((*[head4Size]byte)(head), le.Uint32(ip[12:]), le.Uint32(ip[16:]), srcPort, dstPort, payloadLen)
	} else {
		putHead6((*[head6Size]byte)(head), (*[16]byte)(ip[8:]), (*[16]byte)(ip[24:]), srcPort, dstPort, payloadLen)
	}
}

// putEthernet writes a header that ends where room does, and returns its size.
func putEthernet(room []byte, vlan, etherType uint16) int {
	size := packet.EthernetSize
	if vlan != 0 {
		size += packet.TagSize
	}
	h := room[len(room)-size:]
	clear(h)
	if vlan != 0 {
		be.PutUint32(h[12:], packet.TypeVLAN<<16|uint32(vlan))
	}
	be.PutUint16(h[size-2:], etherType)
	return size
}
