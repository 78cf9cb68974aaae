package engine_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/rss"
	"github.com/millrace-io/millrace/tile"
)

// A bench is an engine on a software NIC.
type bench struct {
	*engine.Engine
	t    *testing.T
	card *softnic.Card
}

func newBench(t *testing.T, cfg engine.Config) *bench {
	testutil.NoLeaks(t)
	card := softnic.New(softnic.Config{})
	return benchOn(t, cfg, card, card)
}

// benchOn takes the card twice, as the engine may see it through a wrapper.
func benchOn(t *testing.T, cfg engine.Config, card *softnic.Card, plugged seam.Card) *bench {
	b := &bench{t: t, card: card}
	cfg.Interface, cfg.RingSize = seam.Plug(&cfg, plugged), 256
	var err error
	b.Engine, err = engine.Open(cfg)
	b.check(err)
	t.Cleanup(func() { b.check(errors.Join(b.Close(), b.card.Close())) })
	return b
}

func (b *bench) check(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

func always(h tile.Handler) func(int) tile.Handler { return func(int) tile.Handler { return h } }

func (b *bench) add(port uint16, h tile.Handler) *engine.Flow {
	b.t.Helper()
	f, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: port}, NewHandler: always(h)})
	b.check(err)
	return f
}

func frameTo(port uint16, payload ...byte) []byte {
	return testframe.Spec{Dst: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.2"), port), Payload: payload}.Build()
}

func (b *bench) send(ports ...uint16) {
	for i, port := range ports {
		b.card.Receive(frameTo(port, byte(i)))
	}
}

func (b *bench) awaitReceived(n uint64) engine.Stats {
	b.t.Helper()
	testutil.Eventually(b.t, fmt.Sprint(n, " packets"), func() bool { return b.Stats().Received >= n })
	return b.Stats()
}

func TestBadConfigurations(t *testing.T) {
	for want, cfg := range map[string]engine.Config{
		"auto, mlx5":          {Backend: "dpdk"},
		"server's socket":     {Backend: engine.Memif},
		"needs an interface":  {Backend: engine.MLX5},
		"name one twice":      {Interface: "lo", Interfaces: []string{"lo"}},
		"empty name":          {Interfaces: []string{""}},
		"at most 16":          {Interfaces: make([]string, 17)},
		"from 1 to 256":       {Tiles: -1},
		"one for each tile":   {Tiles: 2, CPUs: []int{0}},
		"power of two":        {RingSize: 1000},
		"send ring size":      {SendRingSize: 1 << 16},
		"keep limit":          {KeepLimit: -1},
		"key of zeros":        {RSSKey: new(rss.Key)},
		"only this host's":    {Interface: "lo", Backend: engine.Socket, Promiscuous: true},
		"zerocopy, copy or g": {XDP: engine.XDPOptions{Mode: "native"}},
	} {
		if _, err := engine.Open(cfg); !errors.Is(err, engine.ErrConfig) || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v, want %q", cfg, err, want)
		}
	}
	if _, err := engine.Open(engine.Config{Interface: "nosuch0"}); err == nil || !strings.Contains(err.Error(), "this host has lo") {
		t.Errorf("a missing interface: %v", err)
	}
	if _, err := engine.Open(engine.Config{CPUs: []int{1023}}); err == nil || !strings.Contains(err.Error(), "choose another") {
		t.Errorf("a missing CPU: %v", err)
	}
}

func TestBadFlows(t *testing.T) {
	b, nothing := newBench(t, engine.Config{}), always(func(*tile.Batch) {})
	b.add(1, func(*tile.Batch) {})
	for want, cfg := range map[string]engine.FlowConfig{
		"overlaps udp:1": {Rule: flow.MustParse("udp:*"), NewHandler: nothing},
		"rename":         {Name: "udp:1", Rule: flow.Rule{Port: 2}, NewHandler: nothing},
		"give either":    {NewHandler: nothing},
		"no NewHandler":  {Rule: flow.Rule{Port: 2}},
		"returned nil":   {Rule: flow.Rule{Port: 2}, NewHandler: always(nil)},
		"UTF-8":          {Name: "\xff", Rule: flow.Rule{Port: 2}, NewHandler: nothing},
	} {
		if _, err := b.AddFlow(cfg); !errors.Is(err, engine.ErrConfig) || !strings.Contains(err.Error(), want) {
			t.Errorf("%v, want %q", err, want)
		}
	}
	rules := b.card.Rules()
	b.card.Refuse(softnic.CreateFlow, unix.ENOSPC)
	if _, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: 2}, NewHandler: nothing}); !errors.Is(err, unix.ENOSPC) || b.card.Rules() != rules {
		t.Errorf("%v, with %d rules left of %d", err, b.card.Rules(), rules)
	}
	b.card.Refuse(softnic.CreateFlow, 0)
	b.add(2, func(*tile.Batch) {})
}

func TestRunDrains(t *testing.T) {
	b, got := newBench(t, engine.Config{}), 0
	b.add(1, func(batch *tile.Batch) { got += len(batch.Packets()) })
	b.send(slices.Repeat([]uint16{1}, 200)...)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := b.Run(ctx); err != nil || got != 200 || b.card.Rules() != 0 {
		t.Errorf("%v, with %d delivered and %d rules left", err, got, b.card.Rules())
	}
	if _, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: 2}, NewHandler: always(func(*tile.Batch) {})}); !errors.Is(err, engine.ErrClosed) ||
		!errors.Is(b.Run(ctx), engine.ErrClosed) || !errors.Is(b.Health(), engine.ErrClosed) {
		t.Errorf("a closed engine: %v", err)
	}
}

func TestCloseWithoutRunCounts(t *testing.T) {
	b := newBench(t, engine.Config{})
	b.add(1, func(*tile.Batch) { t.Error("a handler ran") })
	b.send(1, 1, 1)
	b.check(b.Close())
	if s := b.Stats(); s.Received != 3 || s.Drops["no_flow"] != 3 {
		t.Errorf("%+v", s)
	}
}

func TestCloseFromAnywhere(t *testing.T) {
	t.Run("handler", func(t *testing.T) {
		b := newBench(t, engine.Config{Tiles: 2})
		b.add(1, func(*tile.Batch) { b.check(b.Close()) })
		b.send(1)
		b.check(b.Run(t.Context()))
	})
	t.Run("event", func(t *testing.T) {
		var b *bench
		opened := make(chan struct{})
		b = newBench(t, engine.Config{OnEvent: func(engine.Event) { <-opened; b.check(b.Close()) }})
		close(opened)
		b.check(b.Start())
		b.card.SetLink(false)
		testutil.Eventually(t, "the engine to close", func() bool { return b.Health() != nil })
	})
	t.Run("beside a handler", func(t *testing.T) {
		b, entered := newBench(t, engine.Config{}), make(chan struct{})
		var finished atomic.Bool
		b.add(1, func(batch *tile.Batch) {
			close(entered)
			testutil.Eventually(t, "Close to begin", func() bool { return b.card.Rules() == 0 })
			time.Sleep(20 * time.Millisecond)
			finished.Store(batch.Packets()[0].Payload()[0] == 0)
		})
		b.check(b.Start())
		b.send(1)
		<-entered
		var closers sync.WaitGroup
		for range 4 {
			closers.Go(func() {
				if err := b.Close(); err != nil || !finished.Load() {
					t.Errorf("Close gave %v before the handler had finished", err)
				}
			})
		}
		closers.Wait()
	})
}

func TestHandlerReplacesItsFlow(t *testing.T) {
	b := newBench(t, engine.Config{Tiles: 2})
	var first *engine.Flow
	var second atomic.Int32
	first = b.add(1, func(*tile.Batch) {
		b.check(first.Close())
		b.add(1, func(*tile.Batch) { second.Add(1) })
	})
	b.check(b.Start())
	b.send(1)
	b.awaitReceived(1)
	b.send(1)
	if b.awaitReceived(2); second.Load() != 1 {
		t.Error("the new flow got nothing")
	}
	if _, err := first.Send(engine.Message{}); !errors.Is(err, engine.ErrClosed) || first.Close() != nil {
		t.Errorf("a closed flow: %v", err)
	}
}

func TestHandlerThatDoesNotReturn(t *testing.T) {
	for name, c := range map[string]struct {
		leave              func()
		delivered, dropped uint64
	}{"boom": {func() { panic("boom") }, 4, 2}, "Goexit": {runtime.Goexit, 3, 3}} {
		t.Run(name, func(t *testing.T) {
			events := make(chan engine.Event, 1)
			b := newBench(t, engine.Config{OnEvent: func(e engine.Event) { events <- e }})
			b.add(1, func(*tile.Batch) {})
			b.add(2, func(*tile.Batch) { c.leave() })
			b.add(3, func(*tile.Batch) {})
			b.send(1, 2, 3, 2, 1)
			b.check(b.Start())
			if e := <-events; e.Kind != engine.HandlerPanic || !strings.Contains(e.Err.Error(), name) || !strings.Contains(e.Err.Error(), `"udp:2"`) {
				t.Errorf("%+v", e)
			}
			b.send(3)
			if s := b.awaitReceived(6); s.Delivered != c.delivered || s.Drops["handler_panic"] != c.dropped {
				t.Errorf("delivered %d, drops %v", s.Delivered, s.Drops)
			}
		})
	}
}

func TestStalledTile(t *testing.T) {
	b, release := newBench(t, engine.Config{Tiles: 2}), make(chan struct{})
	b.add(1, func(*tile.Batch) { <-release })
	b.check(b.Start())
	b.send(1)
	testutil.Eventually(t, "ill health", func() bool { return b.Health() != nil })
	if s := b.Stats(); s.Tiles[0].Stalled == s.Tiles[1].Stalled || s.Events[engine.TileStalled] != 1 {
		t.Errorf("%+v", s)
	}
	close(release)
	testutil.Eventually(t, "good health", func() bool { return b.Health() == nil })
	if s := b.Stats(); max(s.Tiles[0].LongestPollGap, s.Tiles[1].LongestPollGap) < 2*time.Second || s.Events[engine.TileResumed] != 1 {
		t.Errorf("%+v", s)
	}
}

func TestOrder(t *testing.T) {
	for inOrder, want := range map[bool]string{false: "[[0 2 3] [1 5] [4]]", true: "[[0] [1] [2 3] [4] [5]]"} {
		b := newBench(t, engine.Config{InOrder: inOrder})
		var batches [][]byte
		for port := range uint16(3) {
			b.add(port+1, func(batch *tile.Batch) {
				var numbers []byte
				for _, p := range batch.Packets() {
					numbers = append(numbers, p.Payload()...)
				}
				batches = append(batches, numbers)
			})
		}
		b.send(1, 2, 1, 1, 3, 2)
		b.check(errors.Join(b.Start(), b.Close()))
		s := b.Stats()
		if got := fmt.Sprint(batches); got != want || s.Flows[0] != (engine.FlowStats{Name: "udp:1", Delivered: 3, Bytes: 3}) || s.Bytes != 6 || s.Tiles[0].Batches[3] != 1 {
			t.Errorf("InOrder %v: %s, want %s; %+v", inOrder, got, want, s)
		}
	}
}

func TestEmptyBatches(t *testing.T) {
	b := newBench(t, engine.Config{Tiles: 2})
	var often, rarely atomic.Int32
	counter := func(port uint16, n *atomic.Int32, every time.Duration) *engine.Flow {
		f, err := b.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: port}, FlushInterval: every, NewHandler: always(func(batch *tile.Batch) {
			n.Add(int32(1 - len(batch.Packets())))
		})})
		b.check(err)
		return f
	}
	counter(1, &often, time.Millisecond)
	f := counter(2, &rarely, time.Hour)
	counter(3, &rarely, time.Hour)
	b.check(b.Start())
	testutil.Eventually(t, "empty batches on idle tiles", func() bool { return often.Load() > 20 })
	if b.check(f.Close()); rarely.Load() != 2 {
		t.Errorf("%d last batches for a flow on two tiles", rarely.Load())
	}
	if b.check(b.Close()); rarely.Load() != 4 {
		t.Errorf("%d last batches for two flows on two tiles", rarely.Load())
	}
}

func TestTilesArePinnedAndSpreadByTheKey(t *testing.T) {
	allowed, _ := affinity.Allowed()
	key, cpus := rss.Key{1: 0x5a, 5: 0xc3, 9: 0x77, 10: 0x1d, 11: 0x9b, 12: 0xe1, 13: 0x35}, []int{allowed[len(allowed)-1], allowed[0], allowed[0]}
	b := newBench(t, engine.Config{CPUs: cpus, RSSKey: &key})
	table, _ := rss.NewTable(3, 2048)
	b.add(9000, func(batch *tile.Batch) {
		var set unix.CPUSet
		if err := unix.SchedGetaffinity(0, &set); err != nil || set.Count() != 1 || !set.IsSet(cpus[batch.Tile()]) {
			t.Errorf("tile %d may run on %d CPUs (%v)", batch.Tile(), set.Count(), err)
		}
		for _, p := range batch.Packets() {
			if want := table.Tile(key.Hash(p.Src(), p.Dst())); want != batch.Tile() || batch.Time(&p).Unix() != int64(p.Src().Port()) {
				t.Errorf("%v is on tile %d at %v, want tile %d", p.Src(), batch.Tile(), batch.Time(&p), want)
			}
		}
	})
	for port := range uint16(200) {
		b.card.Offer(testframe.Spec{Src: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.1"), port+1)}.Build(), time.Unix(int64(port+1), 0))
	}
	b.check(b.Start())
	if s := b.awaitReceived(200); slices.ContainsFunc(s.Tiles, func(t engine.TileStats) bool { return t.Delivered == 0 }) {
		t.Errorf("%+v", s.Tiles)
	}
	if after, _ := affinity.Allowed(); !slices.Equal(after, allowed) {
		t.Errorf("the process may now run on %v", after)
	}
}

func TestTrafficAllocatesNothing(t *testing.T) {
	b := newBench(t, engine.Config{})
	var seen atomic.Int64
	kept := make([]tile.Kept, 0, 64)
	for port := range uint16(2) {
		b.add(port+1, func(batch *tile.Batch) {
			for _, p := range batch.Packets() {
				k, _ := batch.Keep(&p)
				if kept = append(kept, k); p.Src().Port() != 1000 || batch.Time(&p).IsZero() {
					t.Error("a wrong packet")
				}
				_ = batch.Reply(&p, p.Payload()) // the ring may be full
			}
			tile.Release(kept...)
			kept = kept[:0]
			seen.Add(int64(len(batch.Packets())))
		})
	}
	b.check(b.Start())
	frames, sent := [][]byte{frameTo(1), frameTo(2)}, int64(0)
	if n := testing.AllocsPerRun(200, func() {
		for range 100 {
			b.card.Receive(frames[sent%2])
			sent++
		}
		for seen.Load() < sent {
			runtime.Gosched()
		}
	}); n != 0 {
		t.Errorf("%v allocations for each 100 packets", n)
	}
}

func TestManyFlows(t *testing.T) {
	const flows = 10240
	b := newBench(t, engine.Config{})
	b.check(b.Start())
	configs := make([]engine.FlowConfig, flows)
	for i := range configs {
		configs[i] = engine.FlowConfig{Rule: flow.Rule{Port: uint16(i + 1)}, NewHandler: always(func(*tile.Batch) {})}
	}
	if _, err := b.AddFlows(configs[0], configs[1], configs[0]); !errors.Is(err, engine.ErrConfig) || len(b.Stats().Flows)+b.card.Rules() != 0 {
		t.Fatalf("adding a flow twice: %v, and %v are left", err, b.Stats().Flows)
	}
	_, err := b.AddFlows(configs...)
	b.check(err)
	for port := uint16(1); port <= flows; port += 64 {
		b.send(port)
	}
	for i, f := range b.awaitReceived(flows / 64).Flows {
		if (f.Delivered == 1) != (i%64 == 0) {
			t.Fatalf("%+v", f)
		}
	}
}
