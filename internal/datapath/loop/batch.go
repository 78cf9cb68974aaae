package loop

import (
	"net/netip"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A kept packet outlives its batch, so the top bits of its flags hold its port.
const portShift = 4

const _ = packet.Flags(backend.MaxPorts-1) << portShift

// A Batch is what a handler gets. Its fields are unexported because tile.Batch
// is defined by it.
type Batch struct {
	tile     *Tile
	queue    backend.Queue
	port     int
	descs    []packet.Desc
	bytes    uint64
	sink     *Sink
	wallTime int64 // 0 until it is asked for
	held     backend.Held

	shed             shedding
	nextSparesReport time.Duration
}

// Descs returns the batch's packets.
func (b *Batch) Descs() []packet.Desc { return b.descs }

// DescsAs is Descs for a type that holds a Desc and nothing else.
func DescsAs[T any](b *Batch) []T { return mem.As[[]T](&b.descs) }

// Tile returns the tile's number.
func (b *Batch) Tile() int { return b.tile.cfg.ID }

// UnixNano returns when a packet arrived: by the queue's clock if it has one,
// or else by the host's, read once a burst.
func (b *Batch) UnixNano(d *packet.Desc) int64 {
	if d.Flags&packet.Kept != 0 && b.find(d) == nil {
		return int64(d.Stamp)
	}
	if ns := b.queue.UnixNano(d.Stamp); ns > backend.NoTime {
		return ns
	}
	if b.wallTime == 0 {
		b.wallTime = time.Now().UnixNano()
	}
	return b.wallTime
}

// Keep holds one of the batch's packets, once, or returns nil. The result is good
// until the next call, and its stamp is in Unix nanoseconds.
func (b *Batch) Keep(wanted *packet.Desc) *backend.Held {
	d := b.find(wanted) // only this one escapes, so a caller's copy stays on its stack
	if d == nil || d.Flags&packet.Kept != 0 || header.IsSpent(d) {
		return nil
	}
	b.held.Desc = *d
	kept := packet.Kept | packet.Flags(b.port)<<portShift
	b.held.Desc.Flags |= kept
	b.held.Desc.Stamp = uint64(b.UnixNano(d))
	if !b.queue.Keep(&b.held) {
		b.refuseKeep()
		return nil
	}
	b.tile.counters.keeps++
	if b.held.Pool.Released == nil {
		b.held.Pool.Released = &b.tile.published.released
	}
	d.Flags |= kept
	return &b.held
}

// find returns the batch's own descriptor for d, which may be a copy of it.
func (b *Batch) find(d *packet.Desc) *packet.Desc {
	i := int((mem.AddrOf(d) - mem.Addr(b.descs)) / uintptr(len(mem.BytesOf(d))))
	if i >= len(b.descs) {
		i = slices.IndexFunc(b.descs, func(own packet.Desc) bool {
			return own.Frame == d.Frame && own.PayloadAt == d.PayloadAt && own.Stamp == d.Stamp
		})
	}
	if i < 0 {
		return nil
	}
	return &b.descs[i]
}

// portOf returns the port whose ring brought a packet.
func (b *Batch) portOf(d *packet.Desc) int {
	if d.Flags&packet.Kept != 0 {
		return int(d.Flags >> portShift)
	}
	return b.port
}

// Reply answers a packet.
func (b *Batch) Reply(d *packet.Desc, payload []byte) error {
	return b.tile.cfg.Sender.Reply(b.portOf(d), d, payload)
}

// Send sends datagrams from the flow's address.
func (b *Batch) Send(dst netip.AddrPort, payloads [][]byte) error {
	return b.tile.cfg.Sender.Send(b.sink.Source, dst, payloads)
}

// SendTo sends datagrams to a destination.
func (b *Batch) SendTo(to *send.Destination, payloads [][]byte) error {
	return b.tile.cfg.Sender.SendTo(to, &b.sink.Source, payloads)
}

// Forward sends the selected packets' payloads to a destination.
func (b *Batch) Forward(to *send.Destination, which uint64, inPlace bool) send.Unsent {
	in := send.Received{Descs: b.descs, Which: which & (1<<len(b.descs) - 1), Port: b.port}
	if inPlace {
		in.Queue = b.queue
	}
	return b.tile.cfg.Sender.Forward(to, &b.sink.Source, &in)
}

// Echo answers the selected packets with their own payloads, in place.
func (b *Batch) Echo(which uint64) send.Unsent {
	return b.tile.cfg.Sender.Echo(&send.Received{Descs: b.descs, Which: which & (1<<len(b.descs) - 1), Port: b.port, Queue: b.queue})
}

// HandlerOf returns a handler of tile.Batch, which is defined by Batch, as one of
// Batch. A wrapping closure would add a call for each flow in each burst.
func HandlerOf[B any](handler func(*B)) func(*Batch) {
	return mem.As[func(*Batch)](&handler)
}
