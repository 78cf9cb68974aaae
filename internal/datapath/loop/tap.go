package loop

import (
	"slices"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A Tap looks at a tile's packets, of all flows. It may only read them and their times.
type Tap struct {
	// Dropped asks for the packets that the tile drops, in place of those that it
	// delivers. The Flow of each is then its drop.Reason. One that was dropped
	// unread, or after it was handed over, has no bytes.
	Dropped bool
	// See is given up to a burst of packets, and the port that brought them, or Sockets.
	See func(b *Batch, port int)
}

type taps struct {
	all     []*Tap
	refused []packet.Desc
	shown   drop.Counts // the tile's drops, as far as the taps have seen them
}

// AddTap shows a tap each later burst, before any handler can rewrite it. Call it through Do.
func (t *Tile) AddTap(tap *Tap) {
	if t.taps == nil {
		t.taps = &taps{refused: make([]packet.Desc, 0, backend.BurstSize), shown: t.counters.Drops}
		t.burst.Refused = &t.taps.refused
	}
	t.taps.all = append(t.taps.all, tap)
}

// RemoveTap undoes AddTap. Call it through Do.
func (t *Tile) RemoveTap(tap *Tap) {
	if t.taps == nil {
		return
	}
	t.taps.all = slices.DeleteFunc(t.taps.all, func(other *Tap) bool { return other == tap })
	if len(t.taps.all) == 0 {
		t.taps = nil
		t.burst.Refused = nil
	}
}

func (t *Tile) deliverTapped(q backend.Queue) {
	taps := t.taps
	t.batch.queue = q
	t.batch.wallTime = 0
	t.show(t.burst.Descs[:t.burst.N], false)
	t.show(taps.refused, true)
	for i := range taps.refused {
		taps.shown[taps.refused[i].Flow]++
	}
	taps.refused = taps.refused[:0]
	t.deliver(q)
	if taps.shown != t.counters.Drops {
		t.showOtherDrops()
	}
}

// showOtherDrops shows an empty packet for each drop that came with no frame.
func (t *Tile) showOtherDrops() {
	taps := t.taps
	for reason, count := range t.counters.Drops {
		for ; taps.shown[reason] < count; taps.shown[reason]++ {
			taps.refused = append(taps.refused, packet.Desc{Flow: uint16(reason)})
		}
	}
	t.batch.queue = noQueue{}
	t.show(taps.refused, true)
	taps.refused = taps.refused[:0]
}

func (t *Tile) show(descs []packet.Desc, dropped bool) {
	for part := range slices.Chunk(descs, backend.BurstSize) {
		t.batch.descs = part
		for _, tap := range t.taps.all {
			if tap.Dropped == dropped {
				tap.See(&t.batch, t.batch.port)
			}
		}
	}
	t.batch.descs = nil
}
