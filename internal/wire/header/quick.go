package header

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Reply writes the frame that answers a packet the way it came. The payload may
// be the packet's own, but neither may overlap frame.
func Reply(frame []byte, d *packet.Desc, payload []byte, own *Own, can sendring.Offload) (n int, used sendring.Offload, err error) {
	if d.UDPAt != bareUDPAt || d.Flags&packet.ViaKernel != 0 {
		return replyIPv6(frame, d, payload, own, can)
	}
	in := mem.At[[bareSize]byte](d.Frame) // no other headers are as short
	peer, local := be.Uint32(in[bareIPAt+12:]), be.Uint32(in[bareIPAt+16:])
	peerPort, localPort := be.Uint16(in[bareUDPAt:]), be.Uint16(in[bareUDPAt+2:])
	n = bareSize + len(payload)
	// A subnet's broadcast comes to the broadcast MAC.
	if (in[0]|in[6])&groupBit != 0 || !isOrdinary(peer) || !isOrdinary(local) || peerPort == 0 ||
		n > len(frame) || n-bareIPAt > min(own.MTU, maxPacket) {
		return replyAny(frame, d, payload, own, can)
	}
	const firstWords, ttlAndProtocol = 0x4500<<48 | dontFragment, DefaultTTL<<8 | packet.ProtoUDP
	h, length := (*[bareSize]byte)(frame), uint16(packet.UDPSize+len(payload))
	// Each store overwrites the excess of the one before.
	*(*[8]byte)(h[:]) = [8]byte(in[6:])
	*(*[8]byte)(h[6:]) = [8]byte(in[:])
	be.PutUint16(h[macsSize:], packet.TypeIPv4)
	be.PutUint64(h[bareIPAt:], firstWords|uint64(packet.IPv4Size+length)<<32)
	be.PutUint64(h[bareIPAt+8:], ttlAndProtocol<<48|uint64(local))
	be.PutUint64(h[bareIPAt+16:], uint64(peer)<<32|uint64(localPort)<<16|uint64(peerPort))
	addresses := add(add(uint16(peer>>16), uint16(peer)), add(uint16(local>>16), uint16(local)))
	if can == sendring.NoOffload {
		ipSum := add(addresses, 0x4500+dontFragment+ttlAndProtocol)
		return finishBare(frame, payload, ipSum, add(add(addresses, packet.ProtoUDP), add(peerPort, localPort))), can, nil
	}
	be.PutUint32(h[bareUDPAt+4:], uint32(length)<<16|uint32(add(addresses, packet.ProtoUDP+length)))
	if body := frame[bareSize:n]; !copyShort(body, payload) {
		return copyLong(body, payload), sendring.OffloadPlain, nil
	}
	return n, sendring.OffloadPlain, nil
}

// replyIPv6 is the short way for IPv6 with no tag, extension or tunnel.
func replyIPv6(frame []byte, d *packet.Desc, payload []byte, own *Own, can sendring.Offload) (n int, used sendring.Offload, err error) {
	const (
		srcAt, dstAt = bareIPAt + 8, bareIPAt + 24
		udpAt        = bareIPAt + packet.IPv6Size
		size         = udpAt + packet.UDPSize
	)
	if d.IPAt != bareIPAt || d.UDPAt != udpAt || d.Flags&packet.ViaKernel != 0 {
		return replyAny(frame, d, payload, own, can)
	}
	in := mem.At[[size]byte](d.Frame)
	peerPort, localPort := be.Uint16(in[udpAt:]), be.Uint16(in[udpAt+2:])
	n = size + len(payload)
	// Unspecified and IPv4-mapped addresses start with 0, and multicast with 0xff.
	if in[bareIPAt]>>4 != 6 || (in[0]|in[6])&groupBit != 0 || in[srcAt]+1 < 2 || in[dstAt]+1 < 2 || peerPort == 0 ||
		n > len(frame) || n-bareIPAt > min(own.MTU, maxPacket) {
		return replyAny(frame, d, payload, own, can)
	}
	h, length := (*[size]byte)(frame), uint16(packet.UDPSize+len(payload))
	*(*[8]byte)(h[:]) = [8]byte(in[6:])
	*(*[8]byte)(h[6:]) = [8]byte(in[:])
	be.PutUint16(h[macsSize:], packet.TypeIPv6)
	be.PutUint64(h[bareIPAt:], ipv6Words(0, length, packet.ProtoUDP, DefaultTTL))
	move16(h[srcAt:], in[dstAt:])
	move16(h[dstAt:], in[srcAt:])
	sum := add(packet.Fold(packet.Sum(in[srcAt:udpAt], packet.SumOf(packet.ProtoUDP))), length)
	if can == sendring.NoOffload {
		sum = udpChecksum(add(sum, add(peerPort, localPort)), length, payload)
	}
	be.PutUint64(h[udpAt:], udpHeader(localPort, peerPort, length)|uint64(sum))
	copy(frame[size:], payload)
	return n, min(can, sendring.OffloadPlain), nil
}

// groupBit marks multicast and broadcast in the first byte of a MAC.
const groupBit = 1

// isOrdinary reports whether an IPv4 address lies between 0.0.0.0 and multicast.
func isOrdinary(addr uint32) bool { return addr-1 < 224<<24-1 }
