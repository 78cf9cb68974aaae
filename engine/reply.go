package engine

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// Reply is [tile.Batch.Reply] for any goroutine: the answer leaves from the address
// that the question was sent to, by its link, and with its VLAN tags and tunnel.
// The question must come from this engine, and may be released once Reply returns.
// It never blocks, and its errors are those of [Flow.Send].
func (f *Flow) Reply(question *tile.Kept, payload []byte) error {
	if f.closing.Load() {
		return ErrClosed
	}
	desc := mem.As[packet.Desc](&question.Packet)
	id := 0
	if desc.Frame != 0 {
		id = f.engine.tileFor(desc.Src())
	}
	err := f.engine.senders[id].Inbox.PutReply(&desc, payload)
	f.engine.tiles[id].Wake()
	return err
}
