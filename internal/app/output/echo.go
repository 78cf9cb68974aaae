package output

import (
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// echo answers each datagram with its own payload, from the tile itself.
type echo struct{ sent, failed atomic.Uint64 }

func newEcho(kind.Env) Output { return new(echo) }

func (e *echo) NewHandler(string, int) tile.Handler {
	return func(b *tile.Batch) {
		packets, failed := b.Packets(), 0
		for i := range packets {
			if b.Reply(&packets[i], packets[i].Payload()) != nil {
				failed++
			}
		}
		e.sent.Add(uint64(len(packets) - failed))
		if failed > 0 {
			e.failed.Add(uint64(failed))
		}
	}
}

func (e *echo) Stats() Stats {
	return Stats{Sent: e.sent.Load(), Drops: map[string]uint64{"reply_failed": e.failed.Load()}}
}

func (*echo) Commit()      {}
func (*echo) Close() error { return nil }
