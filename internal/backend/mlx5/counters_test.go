package mlx5_test

import (
	"math"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/rss"
)

func (r *rig) frameFor(tile int) []byte {
	table, err := rss.NewTable(r.tiles, r.TableSize())
	testutil.Check(r.t, err)
	for port := uint16(1); ; port++ {
		if s := (spec{Src: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.1"), port)}).Filled(); table.Tile(testKey.Hash(s.Src, s.Dst)) == tile {
			return s.Build()
		}
	}
}

// overflowTiles makes each tile's ring drop so many packets.
func (r *rig) overflowTiles(drops ...int) {
	for tile, n := range drops {
		for frame := r.frameFor(tile); n > 0; {
			if r.card.Receive(frame) == softnic.Dropped {
				n--
			}
		}
	}
	r.card.CloseBlocks()
	r.drain()
}

func (r *rig) expectDrops(total uint64, byTile ...uint64) {
	r.t.Helper()
	gotTotal, got := r.outOfBuffer(), make([]uint64, r.tiles)
	for tile := range got {
		var counts drop.Counts
		r.TileDrops(tile, &counts)
		got[tile] = counts[drop.OutOfBuffer]
	}
	if gotTotal != total || !slices.Equal(got, byTile) {
		r.t.Fatalf("%d drops, by tile %v; want %d and %v", gotTotal, got, total, byTile)
	}
}

func TestDropsByTileOrElseByPort(t *testing.T) {
	devx := softnic.Config{DEVX: true}
	for name, c := range map[string]struct {
		cfg    softnic.Config
		opts   mlx5.Options
		refuse softnic.Call
		source string
		byTile [3]uint64
	}{
		"offered":         {cfg: devx, source: "tile", byTile: [3]uint64{3, 50, 700}},
		"hidden":          {source: "port"},
		"switched off":    {cfg: devx, opts: mlx5.Options{NoDEVX: true}, source: "port"},
		"sets run out":    {cfg: softnic.Config{DEVX: true, CounterSets: 2}, source: "port", byTile: [3]uint64{3, 50}},
		"context refused": {cfg: devx, refuse: softnic.GetDEVXContext, source: "port"},
		"set refused":     {cfg: devx, refuse: softnic.AllocCounters, source: "port"},
		"attach refused":  {cfg: devx, refuse: softnic.AttachCounters, source: "port"},
		"query refused":   {cfg: devx, refuse: softnic.QueryCounters, source: "port"},
	} {
		t.Run(name, func(t *testing.T) {
			card := newCard(t, c.cfg)
			card.Refuse(c.refuse, unix.EREMOTEIO)
			r := open(t, card, 3, c.opts, "udp:9000")
			r.overflowTiles(3, 50, 700)
			r.expectDrops(753, c.byTile[:]...)
			if got := r.Info().Features["drop_counter"]; got != c.source {
				t.Errorf("counted by %s", got)
			}
			refused := c.cfg.CounterSets > 0 || c.refuse != "" && c.refuse != softnic.GetDEVXContext
			if warnings := r.Info().Warnings; (len(warnings) == 1) != refused {
				t.Errorf("warnings: %q", warnings)
			}
		})
	}
}

func TestATilesCounterWraps(t *testing.T) {
	r := start(t, softnic.Config{DEVX: true}, 2, "udp:9000")
	r.card.SetTileOutOfBuffer(1, math.MaxUint32-4)
	r.expectDrops(math.MaxUint32-4, 0, math.MaxUint32-4)
	r.overflowTiles(1, 25)
	r.card.FailCall(r.card.Calls()+2, unix.EBUSY) // the second tile's read
	r.expectDrops(math.MaxUint32-3, 1, math.MaxUint32-4)
	r.expectDrops(1<<32+21, 1, 1<<32+20)
}

func TestOthersDropsAreNotOurs(t *testing.T) {
	r := start(t, softnic.Config{DEVX: true}, 1, "udp:9000")
	r.card.SetOutOfBuffer(1000)
	r.expectDrops(0, 0)

	// A queue that cannot be attached again stays on the port's set.
	r.overflowTiles(5)
	r.card.Refuse(softnic.AttachCounters, unix.EREMOTEIO)
	r.breakAndRepair(failReceive, 0)
	r.overflowTiles(20)
	r.expectDrops(25, 5)

	r.overflowTiles(100)
	r.card.Refuse(softnic.AttachCounters, 0)
	r.breakAndRepair(failReceive, 0)
	r.card.SetOutOfBuffer(9999)
	r.overflowTiles(1)
	r.expectDrops(126, 6)
}

func TestCountsOutliveTheDevice(t *testing.T) {
	r := start(t, softnic.Config{DEVX: true}, 1, "udp:9000")
	r.overflowTiles(5)
	r.expectDrops(5, 5)
	r.card.Remove()
	r.expectDrops(5, 5)
}

func TestAnUnreadableCounterIsReportedOnceAnOutage(t *testing.T) {
	for call, devx := range map[softnic.Call]bool{softnic.QueryCounters: true, softnic.NetlinkStats: false} {
		r := start(t, softnic.Config{DEVX: devx}, 2, "udp:9000")
		for outage := range uint64(2) {
			r.card.Refuse(call, unix.EBUSY)
			r.overflowTiles(5)
			r.outOfBuffer()
			r.outOfBuffer()
			r.expectEvent(backend.CounterUnreadable, -1, unix.EBUSY.Error())
			r.card.Refuse(call, 0)
			if got := r.outOfBuffer(); got != 5*(outage+1) || len(r.events) > 0 {
				t.Errorf("%s: %d drops and %d more events", call, got, len(r.events))
			}
		}
	}
}
