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

// takeLone adds the next packet to an empty burst, if it is one for plainRun. A tile
// that keeps up gets most packets this way.
func (q *RX) takeLone(b *backend.Burst) bool {
	e, frame := mem.At[cqe](q.CQ.addr(q.CQ.consumed)), q.frames[q.nextSlot()]
	if !e.completes(q.finished) || !q.lone.describe(b, b.Rules.Load(), e, frame, q.Room) {
		return false
	}
	q.CQ.consumed++
	q.finished++
	q.backlog = false
	return true
}

func (l *loneFlow) describe(b *backend.Burst, rules *classify.Table, e *cqe, frame uintptr, room int) bool {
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
