package output

import (
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// echo answers each datagram with its own payload, from the tile itself.
type echo struct{ sent, failed atomic.Uint64 }

func newEcho(kind.Env) Output { return new(echo) }

func (*echo) SendsInPlace() bool { return true }

func (e *echo) NewHandler(flow string, tileID int) tile.Handler {
	return kind.Whole(e, kind.Feed{Flow: flow, Tile: tileID})
}

func (e *echo) NewSelectiveHandler(f kind.Feed) kind.Handler {
	return func(b *tile.Batch, which kind.Selection) {
		var failed int
		if f.Last {
			failed = b.ReplyInPlace(tile.Selection(which)).All().Len()
		} else {
			failed = replyByCopy(b, which)
		}
		e.sent.Add(uint64(which.Len() - failed))
		if failed > 0 {
			e.failed.Add(uint64(failed))
		}
	}
}

func replyByCopy(b *tile.Batch, which kind.Selection) (failed int) {
	for ; which != 0; which = which.Rest() {
		p := &b.Packets()[which.First()]
		if b.Reply(p, p.Payload()) != nil {
			failed++
		}
	}
	return failed
}

func (e *echo) Stats() Stats {
	return Stats{Sent: e.sent.Load(), Drops: map[string]uint64{"reply_failed": e.failed.Load()}}
}

func (*echo) Commit()      {}
func (*echo) Close() error { return nil }
