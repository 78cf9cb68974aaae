package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// plainRun is quick for the commonest case of all: a run of plain datagrams to
// one port. With constant offsets and one flow, its state fits in registers.
func plainRun(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr, room int) int {
	const ipAt, udpAt, payloadAt = packet.EthernetSize, packet.EthernetSize + packet.IPv4Size, 42
	port := binary.BigEndian.Uint16(mem.At[[64]byte](frames[0])[udpAt+2:])
	id := rules.Ports(flow.NoTunnel, false).At(port)
	if id >= classify.Search {
		return 0
	}
	descs, frames := mem.Cast[[4]uint64](b.Descs[b.N:])[:len(cqes)], frames[:len(cqes)]
	offsets, longest := ipAt|udpAt<<16|uint64(id)<<32, uint32(min(room, 0xffff))
	var bytes uint32
	i := 0
	for ; i < len(cqes); i++ {
		e, f := &cqes[i], mem.At[[64]byte](frames[i])
		if e.opcode() != cqeReceived || e.valid&sumsOK != sumsOK || e.tunnel&cqeTunnelled != 0 ||
			le.Uint32(f[ipAt-2:])&typeAndVersionMask != plainIPv4 || le.Uint32(f[ipAt+6:])&fragmentAndProto != wholeUDP {
			break
		}
		// Another port, or a length under 8, makes payloadLen huge.
		payloadLen := binary.BigEndian.Uint32(f[udpAt+2:]) - uint32(port)<<16 - packet.UDPSize
		size := be32(e.byteCnt)
		trailer := size - payloadAt - payloadLen
		if payloadLen|trailer > 0xffff || size > longest || uint32(binary.BigEndian.Uint16(f[ipAt+2:])) != payloadLen+payloadAt-ipAt {
			break
		}
		out := &descs[i]
		out[0], out[1], out[2], out[3] = uint64(frames[i]), be64(e.timestamp), payloadAt|uint64(payloadLen|trailer<<16)<<32, offsets
		bytes += payloadLen
	}
	addRun(b, i, uint64(bytes), id, id)
	return i
}
