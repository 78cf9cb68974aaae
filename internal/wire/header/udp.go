package header

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// udpHeader returns a UDP header with no checksum, for a big-endian store.
func udpHeader(srcPort, dstPort, length uint16) uint64 {
	return uint64(srcPort)<<48 | uint64(dstPort)<<32 | uint64(length)<<16
}

// checksumField returns the field for a datagram that sums to sum without it.
func checksumField(sum uint16) uint16 {
	if sum == 0xffff {
		return 0xffff // 0 means that there is none
	}
	return ^sum
}

// udpChecksum takes the sum of the pseudo-header and the ports.
func udpChecksum(headers, length uint16, payload []byte) uint16 {
	return checksumField(packet.Fold(packet.Sum(payload, packet.SumOf(add(headers, length)))))
}

// putUDPChecksum takes a datagram whose checksum is 0, and the sum of its addresses.
func putUDPChecksum(udp []byte, addresses uint64) {
	be.PutUint16(udp[6:], udpChecksum(add(packet.Fold(addresses), packet.ProtoUDP), uint16(len(udp)), udp))
}

// PutUDP fills in the header of a datagram whose payload is in place, for a raw
// socket to send.
func PutUDP(udp []byte, src, dst netip.AddrPort) {
	be.PutUint64(udp, udpHeader(src.Port(), dst.Port(), uint16(len(udp))))
	// The ::ffff: before an IPv4 address adds nothing in ones' complement.
	from, to := src.Addr().As16(), dst.Addr().As16()
	putUDPChecksum(udp, packet.Sum(from[:], packet.Sum(to[:], 0)))
}

// FinishChecksum does what a sender on this host left for a card to do. A
// checksum that is simply wrong stays so.
func FinishChecksum(frame []byte) {
	var h packet.Headers
	if h.Parse(frame) != drop.None || h.VerifyDatagram(frame, 0) == drop.None {
		return
	}
	if h.VerifyDatagram(frame, packet.TrustUnfinished) == drop.None {
		udp := frame[h.Inner.Next:][:packet.UDPSize+h.PayloadLen]
		be.PutUint16(udp[6:], udpChecksum(0, 0, udp)) // the field holds the pseudo-header's sum
	}
}
