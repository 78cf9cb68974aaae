package loop

import (
	"errors"
	"math/bits"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// SparesExhausted is the event of a Keep that found no spare frame.
const SparesExhausted backend.EventKind = "spares_exhausted"

const sparesReportInterval = 10 * time.Second

var errNoSpares = errors.New("a handler could not keep a packet, as the keep limit has been reached; release packets sooner, or raise it")

// A shedding is what Shed has counted of one batch.
type shedding struct {
	batch        batchID
	which, bytes uint64
}

// A batchID tells batches apart, so that the loop need not reset anything for each.
type batchID struct {
	first    *packet.Desc
	port     int
	received uint64
}

// shedding returns the record of the present batch, which must not be empty.
func (b *Batch) shedding() *shedding {
	if id := (batchID{&b.descs[0], b.port, b.tile.counters.ByPort[b.port]}); b.shed.batch != id {
		b.shed = shedding{batch: id}
	}
	return &b.shed
}

// Shed counts the selected packets as dropped, but for those already shed or used up.
func (b *Batch) Shed(which uint64) {
	which &= 1<<len(b.descs) - 1
	if which == 0 {
		return
	}
	shed := b.shedding()
	var packets, bytes uint64
	for left := which &^ shed.which; left != 0; left &= left - 1 {
		if d := &b.descs[bits.TrailingZeros64(left)]; !header.IsSpent(d) {
			shed.which |= left & -left
			packets++
			bytes += uint64(d.PayloadLen)
		}
	}
	shed.bytes += bytes
	b.countDropped(packets, bytes, drop.Shed)
}

// Refuse counts one of the batch's packets as dropped rather than delivered. The
// reason must be drop.FirstInFlow or a later one.
func (b *Batch) Refuse(d *packet.Desc, reason drop.Reason) {
	b.countDropped(1, uint64(d.PayloadLen), reason)
}

// dropRest counts as dropped all of the batch that has not been shed.
func (b *Batch) dropRest(reason drop.Reason) {
	if len(b.descs) > 0 {
		shed := b.shedding()
		b.countDropped(uint64(len(b.descs)-bits.OnesCount64(shed.which)), b.bytes-shed.bytes, reason)
	}
}

func (b *Batch) countDropped(packets, bytes uint64, reason drop.Reason) {
	b.sink.total.Packets -= packets
	b.sink.total.Bytes -= bytes
	b.sink.drops[reason-drop.FirstInFlow].Add(packets)
	b.tile.counters.Drops[reason] += packets
}

// AddDrops adds the sink's drops to total. Any goroutine may call it.
func (s *Sink) AddDrops(total *drop.FlowCounts) {
	for i := range s.drops {
		total[i] += s.drops[i].Load()
	}
}

func (b *Batch) refuseKeep() {
	t := b.tile
	t.counters.KeepsRefused++
	if t.lastPoll >= b.nextSparesReport {
		b.nextSparesReport = t.lastPoll + sparesReportInterval
		t.cfg.Report(backend.Event{Kind: SparesExhausted, Tile: t.cfg.ID, Err: errNoSpares})
	}
}

// idle reports whether the tile is asleep or has stopped. Any goroutine may call it.
func (t *Tile) idle() bool {
	select {
	case <-t.done:
		return true
	default:
		return t.published.resting.Load()
	}
}
