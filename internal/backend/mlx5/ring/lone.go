package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A loneFlow remembers the last lone packet's port and its shortcut. The processor
// then guesses that the next has the same, and goes on to the handler while the
// frame is still on its way from memory.
type loneFlow struct {
	rules    *classify.Table
	port, id uint16
}

// take adds a packet to an empty burst, if it is one for plainRun.
func (l *loneFlow) take(b *backend.Burst, e *cqe, frame uintptr, room int) bool {
	rules := b.Rules.Load()
	f := mem.At[[64]byte](frame)
	if !isPlain(e, f) {
		return false
	}
	if port := binary.BigEndian.Uint16(f[plainUDPAt+2:]); port != l.port || rules != l.rules {
		*l = loneFlow{rules, port, rules.Ports(flow.NoTunnel, false).At(port)}
	}
	payloadLen, trailer, ok := plainLengths(e, f, l.port, uint32(min(room, 0xffff)))
	if !ok || l.id >= classify.Search {
		return false
	}
	describePlain(&b.Descs[0], e, frame, payloadLen, trailer, l.id)
	b.N = 1
	b.Bytes = uint64(payloadLen)
	return true
}
