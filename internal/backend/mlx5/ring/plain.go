package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Offsets in an untagged IPv4 datagram without options.
const (
	plainIPAt      = packet.EthernetSize
	plainUDPAt     = plainIPAt + packet.IPv4Size
	plainPayloadAt = plainUDPAt + packet.UDPSize
)

// plainRun is quick for the commonest case of all: a run of plain datagrams to
// one port. With constant offsets and one flow, its state fits in registers.
func plainRun(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr, room int) int {
	port := binary.BigEndian.Uint16(mem.At[[64]byte](frames[0])[plainUDPAt+2:])
	id := rules.Ports(flow.NoTunnel, false).At(port)
	if id >= classify.Search {
		return 0
	}
	descs, frames := b.Descs[b.N:][:len(cqes)], frames[:len(cqes)]
	longest := uint32(min(room, 0xffff))
	var bytes uint32
	i := 0
	for ; i < len(cqes); i++ {
		e, f := &cqes[i], mem.At[[64]byte](frames[i])
		if !isPlain(e, f) {
			break
		}
		payloadLen, trailer, ok := plainLengths(e, f, port, longest)
		if !ok {
			break
		}
		describePlain(&descs[i], e, frames[i], payloadLen, trailer, id)
		bytes += payloadLen
	}
	addRun(b, i, uint64(bytes), id, id)
	return i
}

// isPlain reports whether the card has verified a whole, plain datagram.
func isPlain(e *cqe, f *[64]byte) bool {
	return e.opcode() == cqeReceived && e.valid&sumsOK == sumsOK && e.tunnel&cqeTunnelled == 0 &&
		le.Uint32(f[plainIPAt-2:])&typeAndVersionMask == plainIPv4 && le.Uint32(f[plainIPAt+6:])&fragmentAndProto == wholeUDP
}

// plainLengths reports whether a plain datagram is to the port, and its lengths agree.
func plainLengths(e *cqe, f *[64]byte, port uint16, longest uint32) (payloadLen, trailer uint32, ok bool) {
	// Another port, or a length under 8, makes payloadLen huge.
	payloadLen = binary.BigEndian.Uint32(f[plainUDPAt+2:]) - uint32(port)<<16 - packet.UDPSize
	size := be32(e.byteCnt)
	trailer = size - plainPayloadAt - payloadLen
	return payloadLen, trailer, payloadLen|trailer <= 0xffff && size <= longest &&
		uint32(binary.BigEndian.Uint16(f[plainIPAt+2:])) == payloadLen+plainPayloadAt-plainIPAt
}

// describePlain writes a Desc in four stores.
func describePlain(d *packet.Desc, e *cqe, frame uintptr, payloadLen, trailer uint32, id uint16) {
	words := mem.As[*[4]uint64](&d)
	words[0] = uint64(frame)
	words[1] = be64(e.timestamp)
	words[2] = plainPayloadAt | uint64(payloadLen|trailer<<16)<<32
	words[3] = plainIPAt | plainUDPAt<<16 | uint64(id)<<32
}
