package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var le = binary.LittleEndian

const sumsOK = cqeL3OK | cqeL4OK

// Runs of header bytes, as little-endian loads see them.
const (
	typeAndVersionMask = 0xffffff   // EtherType; IP version and header length
	plainIPv4          = 0x450008   // IPv4 without options
	fragmentAndProto   = 0xff00ff3f // fragment bits; TTL; protocol
	wholeUDP           = packet.ProtoUDP << 24
	wholeGRE           = packet.ProtoGRE << 24
	greIPv4            = 0x00080000 // no flags; protocol 0x0800
	greKeyBit          = 0x20
)

// quick adds packets to b for as long as they are of the common kind, and
// returns how many it added. That kind is an untagged IPv4 datagram, plain or in
// GRE with at most a key, which the card has verified and a flow takes.
// The result is exactly that of RX.slow; a fuzz test holds them together.
func quick(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr, room int) int {
	descs := mem.Cast[[4]uint64](b.Descs[b.N:])[:len(cqes)]
	frames = frames[:len(cqes)]
	var bytes uint64
	longest := uint64(min(room, 0xffff))
	allFlows, anyFlows := uint16(0xffff), uint16(0)
	i := 0
	for ; i < len(cqes); i++ {
		e, f := &cqes[i], mem.At[[128]byte](frames[i])
		if e.opcode() != cqeReceived || e.valid&sumsOK != sumsOK || le.Uint32(f[12:])&typeAndVersionMask != plainIPv4 {
			break
		}
		size, end := uint64(be32(e.byteCnt)), packet.EthernetSize+uint64(binary.BigEndian.Uint16(f[16:]))
		ip, ipAt, ports, encap := (*[28]byte)(f[packet.EthernetSize:]), uint64(packet.EthernetSize), rules.Ports(flow.NoTunnel, false), packet.Plain
		if e.tunnel&cqeTunnelled != 0 {
			gre := le.Uint32(f[34:])
			if le.Uint32(ip[6:])&fragmentAndProto != wholeGRE || gre&^greKeyBit != greIPv4 || !headerSumHolds(ip) {
				break
			}
			ipAt = 38 + uint64(gre&greKeyBit>>3)
			ip, ports, encap = (*[28]byte)(f[ipAt:]), rules.Ports(flow.GRE, false), packet.GRE
			if ip[0] != 0x45 || ipAt+uint64(binary.BigEndian.Uint16(ip[2:])) != end {
				break
			}
		}
		udpAt, udpLen := ipAt+packet.IPv4Size, uint64(binary.BigEndian.Uint16(ip[24:]))
		if le.Uint32(ip[6:])&fragmentAndProto != wholeUDP || udpLen < packet.UDPSize || udpAt+udpLen != end || end > size || size > longest {
			break
		}
		id := ports.At(binary.BigEndian.Uint16(ip[22:]))
		if id >= classify.Search {
			var found bool
			if id, _, found = rules.Decide(quickLayout(ipAt), f[:]); !found {
				break
			}
		}
		payloadLen := udpLen - packet.UDPSize
		d := &descs[i] // a packet.Desc, in four stores
		d[0], d[1] = uint64(frames[i]), be64(e.timestamp)
		d[2] = udpAt + packet.UDPSize | payloadLen<<32 | (size-end)<<48
		d[3] = ipAt | udpAt<<16 | uint64(id)<<32 | uint64(encap)<<48
		bytes += payloadLen
		allFlows, anyFlows = allFlows&id, anyFlows|id
	}
	addRun(b, i, bytes, anyFlows, allFlows)
	return i
}

var quickLayouts = [...]classify.Layout{
	newLayout(0, 0, false).fields(),
	newLayout(0, packet.GRESize, false).fields(),
	newLayout(0, packet.GRESize+greKeySize, false).fields(),
}

// quickLayout returns the layout that has its datagram's IP header at ipAt.
func quickLayout(ipAt uint64) *classify.Layout {
	i := 0
	for uint64(quickLayouts[i].IPAt) != ipAt {
		i++
	}
	return &quickLayouts[i]
}

// addRun adds n packets that have been described, given their flows ORed and ANDed.
func addRun(b *backend.Burst, n int, bytes uint64, anyFlows, allFlows uint16) {
	if n > 0 {
		b.Mixed |= (allFlows ^ anyFlows) | (anyFlows ^ b.Descs[0].Flow)
		b.N += n
		b.Bytes += bytes
	}
}

func headerSumHolds(ip *[28]byte) bool {
	sum := uint64(le.Uint32(ip[0:])) + uint64(le.Uint32(ip[4:])) + uint64(le.Uint32(ip[8:])) + uint64(le.Uint32(ip[12:])) + uint64(le.Uint32(ip[16:]))
	return packet.Fold(sum) == 0xffff
}
