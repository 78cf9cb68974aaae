package output

import (
	"context"
	"sync/atomic"

	"github.com/millrace-io/millrace/tile"
)

// echo answers each datagram with its own payload, from the tile itself.
type echo struct{ sent, failed atomic.Uint64 }

func openEcho(context.Context, Spec, Env) (Output, error) { return new(echo), nil }

func (e *echo) NewHandler(string, int) tile.Handler {
	return func(b *tile.Batch) {
		packets, failed := b.Packets(), 0
		for i := range packets {
			if b.Reply(&packets[i], packets[i].Payload()) != nil {
				failed++
			}
		}
		if e.sent.Add(uint64(len(packets) - failed)); failed > 0 {
			e.failed.Add(uint64(failed))
		}
	}
}

func (e *echo) Stats() Stats {
	return Stats{Sent: e.sent.Load(), Drops: map[string]uint64{"reply_failed": e.failed.Load()}}
}

func (*echo) Commit()      {}
func (*echo) Close() error { return nil }
