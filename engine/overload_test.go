package engine_test

import (
	"errors"
	"maps"
	"reflect"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

func TestShedPacketsAreCountedOnceForTheirFlow(t *testing.T) {
	for _, inOrder := range []bool{false, true} {
		t.Run(map[bool]string{false: "sorted", true: "in order"}[inOrder], func(t *testing.T) {
			b := newBench(t, engine.Config{InOrder: inOrder})
			b.add(1, func(*tile.Batch) {})
			shedder := b.add(2, func(batch *tile.Batch) {
				batch.Shed(1)
				batch.Shed(1 | 1<<40)
			})
			b.add(3, func(batch *tile.Batch) {
				batch.Shed(2)
				panic("boom")
			})
			b.send(1, 2, 2, 3, 3, 3)
			b.check(b.Start())
			b.awaitReceived(6)
			b.send(2)
			b.awaitReceived(7)
			b.send(2)
			b.awaitReceived(8)
			next := engine.FlowConfig{Rule: flow.Rule{Port: 2}, NewHandler: always(func(*tile.Batch) {})}
			testutil.Must(b.Apply(t.Context(), engine.Change{Remove: []*engine.Flow{shedder}, Add: []engine.FlowConfig{next}}))

			s := b.Stats()
			want := map[string]map[string]uint64{
				"udp:2": {engine.DropShed: 3, engine.DropHandlerPanic: 0, engine.DropReaderFull: 0},
				"udp:3": {engine.DropShed: 1, engine.DropHandlerPanic: 2, engine.DropReaderFull: 0},
			}
			if !reflect.DeepEqual(s.FlowDrops, want) {
				t.Errorf("the flows dropped %v, want %v", s.FlowDrops, want)
			}
			if s.Delivered != 2 || s.Bytes != 2 || s.Drops[engine.DropShed] != 4 || s.Drops[engine.DropHandlerPanic] != 2 {
				t.Errorf("delivered %d with %d bytes, and dropped %v", s.Delivered, s.Bytes, s.Drops)
			}
		})
	}
}

func TestKeptPacketsAreCountedUntilReleased(t *testing.T) {
	b := newBench(t, engine.Config{KeepLimit: 3})
	kept := make(chan tile.Kept, 3)
	b.add(1, func(batch *tile.Batch) {
		for _, p := range batch.Packets() {
			if k, ok := batch.Keep(&p); ok {
				kept <- k
			}
		}
	})
	b.send(1, 1, 1, 1, 1)
	b.check(b.Start())
	if s := b.awaitReceived(5); s.Tiles[0].Kept != 3 || s.Tiles[0].KeepsRefused != 2 || s.Events[engine.SparesExhausted] != 1 {
		t.Errorf("%+v, events %v", s.Tiles[0], s.Events)
	}
	first := <-kept
	tile.Release(first, first)
	testutil.Eventually(t, "two packets kept", func() bool { return b.Stats().Tiles[0].Kept == 2 })
	b.check(b.Close())
	tile.Release(<-kept, <-kept)
	if n := b.Stats().Tiles[0].Kept; n != 0 {
		t.Errorf("%d are kept after the last release", n)
	}
}

func TestEveryReasonHasAConstant(t *testing.T) {
	s := newBench(t, engine.Config{}).Stats()
	check := func(counts map[string]uint64, constants ...string) {
		slices.Sort(constants)
		if reasons := slices.Sorted(maps.Keys(counts)); !slices.Equal(reasons, constants) {
			t.Errorf("the reasons are %q, and the constants %q", reasons, constants)
		}
	}
	check(s.Drops, engine.DropOutOfBuffer, engine.DropSocketBuffer, engine.DropXDPRing, engine.DropTooLong, engine.DropReceiveError,
		engine.DropTruncated, engine.DropMalformed, engine.DropFragment, engine.DropNotUDP, engine.DropBadIPChecksum, engine.DropBadUDPChecksum,
		engine.DropBadGREChecksum, engine.DropNoFlow, engine.DropHandlerPanic, engine.DropReaderFull, engine.DropShed)
	check(s.SendDrops, engine.SendDropQueueFull, engine.SendDropTooLarge, engine.SendDropUnreachable, engine.SendDropError)
}

func TestAMissingInterfaceAndAMissingBackendAreToldApart(t *testing.T) {
	_, err := engine.Open(engine.Config{Interface: "nosuch0", Backend: engine.MLX5})
	if !errors.Is(err, engine.ErrNoInterface) || errors.Is(err, engine.ErrUnavailable) {
		t.Errorf("a missing interface: %v", err)
	}
	_, err = engine.Open(engine.Config{Interface: "lo", Backend: engine.MLX5})
	if !errors.Is(err, engine.ErrUnavailable) || errors.Is(err, engine.ErrNoInterface) || !strings.HasPrefix(err.Error(), "mlx5: ") {
		t.Errorf("mlx5 on loopback: %v", err)
	}
}

func TestTilesAreLabelledInProfiles(t *testing.T) {
	b := newBench(t, engine.Config{Tiles: 2})
	b.check(b.Start())
	testutil.Eventually(t, "the label of tile 1", func() bool {
		var profile strings.Builder
		b.check(pprof.Lookup("goroutine").WriteTo(&profile, 1))
		return strings.Contains(profile.String(), `"millrace_tile":"1"`)
	})
}
