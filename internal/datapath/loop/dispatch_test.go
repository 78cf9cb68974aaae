package loop

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Bursts of one flow, of few and of many each take a path of their own.
func TestEveryPacketOfABurstIsCountedOnce(t *testing.T) {
	const flows, withoutSink, panics, exits = 60, 1, 2, 3
	random := rand.New(rand.NewPCG(11, 12))
	tile := newTile(t, Config{Report: func(backend.Event) {}})
	var sinks [flows]Sink
	var handled [flows]FlowCounters
	var order []uint64
	for id := range uint16(flows) {
		sinks[id].Handler = func(b *Batch) {
			switch id {
			case panics:
				panic("planted")
			case exits:
				runtime.Goexit()
			}
			for _, d := range b.Descs() {
				handled[d.Flow].Packets++
				handled[d.Flow].Bytes += uint64(d.PayloadLen)
				order = append(order, d.Stamp)
			}
		}
		if id != withoutSink {
			tile.SetSink(id, &sinks[id])
		}
	}
	for range 3000 {
		b, from := &tile.burst, random.IntN(6)
		b.N, b.Bytes, b.Mixed, order, tile.counters.Drops = 0, 0, 0, nil, drop.Counts{}
		tile.cfg.InOrder, tile.sorter.resting = random.IntN(4) == 0, 0
		spread, exited, sound := []int{1, 4, flows - from}[random.IntN(3)], false, 0
		for i := range 1 + random.IntN(backend.BurstSize) {
			id := uint16(from + random.IntN(spread))
			b.Descs[i] = packet.Desc{Flow: id, Stamp: uint64(i), PayloadLen: uint16(random.IntN(100))}
			b.Commit()
			if exited = exited || id == exits; id != withoutSink && id != panics {
				sound++
			}
		}
		done := make(chan struct{})
		go func() {
			defer close(done)
			tile.deliver(noQueue{})
		}()
		<-done
		drops := &tile.counters.Drops
		if len(order)+int(drops[drop.NoFlow]+drops[drop.HandlerPanic]) != b.N || !exited && len(order) != sound || tile.cfg.InOrder && !slices.IsSorted(order) {
			t.Fatalf("delivered %v and dropped %v of %v", order, drops.Named(), b.Descs[:b.N])
		}
		for id := range sinks {
			if sinks[id].total != handled[id] {
				t.Fatalf("flow %d counts %v, but was given %v", id, sinks[id].total, handled[id])
			}
		}
	}
}

func TestASinkThatAHandlerReplacesGetsNoMoreOfTheBurst(t *testing.T) {
	tile := newTile(t, Config{InOrder: true})
	removed := Sink{Handler: func(*Batch) { t.Error("a removed sink was called") }}
	replaced, replacement := Sink{Handler: removed.Handler}, Sink{Handler: func(*Batch) {}}
	tile.SetSink(0, &Sink{Handler: func(*Batch) {
		tile.SetSink(1, nil)
		tile.SetSink(2, &replacement)
	}})
	tile.SetSink(1, &removed)
	tile.SetSink(2, &replaced)
	for i, id := range []uint16{0, 1, 1, 2} {
		tile.burst.Descs[i] = packet.Desc{Flow: id, PayloadLen: 10}
		tile.burst.Commit()
	}
	tile.deliver(noQueue{})
	got := []FlowCounters{removed.total, replaced.total, replacement.total}
	if !slices.Equal(got, []FlowCounters{{}, {}, {1, 10}}) || tile.counters.Drops != (drop.Counts{drop.NoFlow: 2}) {
		t.Errorf("counted %v, and dropped %v", got, tile.counters.Drops.Named())
	}
}
