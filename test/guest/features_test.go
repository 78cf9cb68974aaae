//go:build vm

package guest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	driver "github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/mlx5"
	"github.com/millrace-io/millrace/rss"
	"github.com/millrace-io/millrace/tile"
)

const smallRing = 64

// A featuresRig is an engine whose handlers check every byte.
type featuresRig struct {
	*engine.Engine
	*sources
	t      *testing.T
	key    rss.Key
	paused sync.RWMutex
	echo   atomic.Bool
	sound  atomic.Int64
}

func openFeatures(t *testing.T, s *sources, tiles int, opts mlx5.Options) *featuresRig {
	r := &featuresRig{sources: s, t: t, key: rss.Key(sourceNoise)}
	var err error
	r.Engine, err = engine.Open(engine.Config{
		Interface: testutil.HostLink, Backend: engine.MLX5, Tiles: tiles, RingSize: smallRing, SendRingSize: smallRing, KeepLimit: 1, RSSKey: &r.key, MLX5: opts,
	})
	succeed(t, err)
	t.Cleanup(func() { succeed(t, r.Close()) })
	_, err = r.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: featuresPort}, NewHandler: func(int) tile.Handler { return r.handle }})
	succeed(t, err)
	succeed(t, r.Start())
	return r
}

func (r *featuresRig) handle(b *tile.Batch) {
	r.paused.RLock()
	defer r.paused.RUnlock()
	for i, packets := 0, b.Packets(); i < len(packets); i++ {
		if p := &packets[i]; !isNumbered(p.Payload()) {
			r.t.Errorf("received %x", p.Payload())
		} else if r.sound.Add(1); r.echo.Load() {
			_ = b.Reply(p, p.Payload()) // the far end counts them
		}
	}
}

// overload offers each tile so many small packets while its handler is held up,
// and requires each to be delivered or counted. It returns the new drops.
func (r *featuresRig) overload(counts ...int) (total uint64, byTile []uint64) {
	table, err := rss.NewTable(len(counts), 2048)
	succeed(r.t, err)
	before, sound, offered := r.Stats(), r.sound.Load(), uint64(0)
	func() {
		r.paused.Lock()
		defer r.paused.Unlock()
		for id, count := range counts {
			source := 0
			for table.Tile(r.key.Hash(sourceAddr(source), featuresAddr)) != id {
				source++
			}
			for offered += uint64(count); count > 0; count -= 100 {
				r.ask(r.t, source, min(count, 100), 18)
			}
		}
	}()
	var after engine.Stats
	testutil.Eventually(r.t, "every packet to be delivered or counted", func() bool {
		after = r.Stats()
		total = after.Drops["out_of_buffer"] - before.Drops["out_of_buffer"]
		return uint64(r.sound.Load()-sound)+total == offered
	})
	for id, now := range after.Tiles {
		byTile = append(byTile, now.Drops["out_of_buffer"]-before.Tiles[id].Drops["out_of_buffer"])
	}
	return total, byTile
}

func compressedSoFar(t *testing.T) (n int) {
	_, status, _ := strings.Cut(output(t, shared("card"), "status"), "compressed ")
	_, err := fmt.Sscan(status, &n)
	succeed(t, err)
	return n
}

func portDrops(t *testing.T) uint64 {
	const port = "/sys/class/infiniband/mlx5_0/ports/1/hw_counters/"
	succeed(t, os.WriteFile(port+"lifespan", []byte("0"), 0)) // or it is cached
	text, err := os.ReadFile(port + "out_of_buffer")
	succeed(t, err)
	n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	succeed(t, err)
	return n
}

// openBare opens the driver with no tile to poll it.
func openBare(t *testing.T, opts mlx5.Options) *driver.Device {
	d, err := driver.Open(sys.Linux{}, backend.Config{
		Interface: testutil.HostLink, Tiles: 1, RingSize: smallRing, SendSize: smallRing,
		Report: func(e backend.Event) { t.Errorf("%+v", e) },
	}, driver.Options(opts))
	succeed(t, err)
	t.Cleanup(func() { succeed(t, d.Close()) })
	return d
}

func TestVMFeatures(t *testing.T) {
	s := withSources(t)
	if s == nil {
		return
	}
	output(t, shared("card"), "compress", "5ms")
	for name, opts := range map[string]mlx5.Options{
		"none":   {NoMultiPacket: true, NoRelaxedOrdering: true, NoChecksumOffload: true},
		"inline": {InlineSend: true}, "compressed": {CQECompression: true}, "striding": {StridingRQ: true},
		"all": {InlineSend: true, CQECompression: true, StridingRQ: true},
	} {
		t.Run(name, func(t *testing.T) { echoWith(t, s, opts) })
	}
	// Only an inline send can take its frame from memory that the card cannot read.
	t.Run("inline frames need no read", func(t *testing.T) {
		ring, before := openBare(t, mlx5.Options{InlineSend: true}).SendRing(0), s.ask(t, 0, 0, 0)
		private, err := mem.Map(mem.System{}, smallRing*int(ring.Stride))
		succeed(t, err)
		defer private.Close()
		ring.Lay(mem.Addr(private.Bytes), ring.Stride)
		for n := range smallRing {
			frame := testframe.Spec{Src: featuresAddr, Dst: sourceAddr(0), DstMAC: net.HardwareAddr{2, 0, 0, 0, 0, 1}, Payload: numbered(uint32(n), 220-42-n)}.Build()
			ring.Post(copy(ring.Next(), frame), sendring.NoOffload)
		}
		ring.Flush()
		testutil.Eventually(t, "the frames to arrive", func() bool {
			ring.Reap()
			return ring.Sent == smallRing && s.ask(t, 0, 0, 0) == before+smallRing
		})
	})
}

func echoWith(t *testing.T, s *sources, opts mlx5.Options) {
	const rounds, each = 20, 32
	r, compressed, echoed := openFeatures(t, s, 1, opts), compressedSoFar(t), s.ask(t, 0, 0, 0)
	for name, want := range map[string]bool{
		"inline_send": opts.InlineSend, "cqe_compression": opts.CQECompression, "striding_rq": opts.StridingRQ,
		"multi_packet_send": !opts.NoMultiPacket, "relaxed_ordering": !opts.NoRelaxedOrdering,
	} {
		if info := r.Info(); info.Features[name] != strconv.FormatBool(want) {
			t.Errorf("%s should be %v: %+v", name, want, info)
		}
	}
	r.echo.Store(true)
	for round := range rounds {
		s.ask(t, 0, each, 0)
		testutil.Eventually(t, "the echoes", func() bool { return s.ask(t, 0, 0, 0) == echoed+(round+1)*each })
	}
	r.echo.Store(false)
	if got := compressedSoFar(t) - compressed; (got > 0) != opts.CQECompression {
		t.Errorf("the card compressed %d completions", got)
	}
	// The card's own count of drops shows how many packets its queue took. A plain
	// one takes 64, and a striding one of 4 entries all that its strides allow.
	offered, least, most := 200, uint64(smallRing), uint64(smallRing)
	if opts.StridingRQ {
		offered, least, most = 2100, 3*512, 4*512
	}
	dropped, _ := r.overload(offered)
	if stats, took := r.Stats(), uint64(offered)-dropped; took < least || took > most || stats.SentByKernel != 0 || stats.Events[engine.QueueFailed] != 0 {
		t.Errorf("the queue took %d packets; %+v", took, stats)
	}
}

func TestVMDropCounters(t *testing.T) {
	s := withSources(t, "--devx")
	if s == nil {
		return
	}
	t.Run("by tile", func(t *testing.T) { countByTile(t, s, mlx5.Options{}, smallRing, smallRing) })
	t.Run("by tile, with every feature", func(t *testing.T) {
		countByTile(t, s, mlx5.Options{InlineSend: true, CQECompression: true, StridingRQ: true}, 3*512, 4*512)
	})
	t.Run("bound to a queue pair", func(t *testing.T) {
		d, before := openBare(t, mlx5.Options{NoDEVX: true}), portDrops(t)
		scope := backend.Scope{MAC: [6]byte{2, 0, 0, 0, 0, 2}, Addrs: []netip.Addr{featuresAddr.Addr()}}
		succeed(t, d.SetScope(&scope))
		succeed(t, d.Add([]flow.Rule{{Port: featuresPort}}))
		set, err := d.BindCounters(0)
		succeed(t, err)
		s.ask(t, 0, smallRing+25, 18)
		bound, err := set.Read()
		var counted drop.Counts
		d.Drops(&counted)
		if n, ok := bound["out_of_buffer"]; err != nil || !ok || n != 0 || portDrops(t) != before+25 || counted[drop.OutOfBuffer] != 25 {
			t.Errorf("the bound set reads %v, %v; the port's rose by %d; the driver counts %v", bound, err, portDrops(t)-before, counted.Named())
		}
		succeed(t, set.Unbind())
		if _, err := set.Read(); err == nil {
			t.Error("the set outlived its binding")
		}
	})
	t.Run("after a removal", func(t *testing.T) {
		r := openFeatures(t, s, 1, mlx5.Options{})
		dropped, _ := r.overload(100)
		succeed(t, os.WriteFile("/sys/bus/auxiliary/drivers/mlx5_ib.rdma/unbind", []byte("mlx5_core.rdma.0"), 0))
		succeed(t, r.Close())
		if got := r.Stats().Tiles[0].Drops["out_of_buffer"]; got != dropped || got != 100-smallRing {
			t.Errorf("%d drops, of %d", got, dropped)
		}
	})
}

// countByTile is for rings that take from least to most packets.
func countByTile(t *testing.T, s *sources, opts mlx5.Options, least, most uint64) {
	r, onPort := openFeatures(t, s, 2, opts), portDrops(t)
	if info := r.Info(); info.Features["drop_counter"] != "tile" {
		t.Fatalf("%+v", info)
	}
	for _, injury := range [][]string{nil, {"fail rq 0", "overrun rq 1", "overrun sq 0"}} {
		for _, request := range injury {
			before := r.Stats().Events[engine.QueueRecovered]
			output(t, shared("card"), request)
			testutil.Eventually(t, "the repair after "+request, func() bool {
				events := r.Stats().Events
				return events[engine.QueueRecovered] > before && events[engine.QueueRecovered] == events[engine.QueueFailed]
			})
		}
		offered := []int{int(most) + 7, int(most) + 90}
		total, byTile := r.overload(offered...)
		for id, dropped := range byTile {
			if took := uint64(offered[id]) - dropped; took < least || took > most {
				t.Errorf("after %q, tile %d dropped %d of %d", injury, id, dropped, offered[id])
			}
		}
		if total != byTile[0]+byTile[1] || portDrops(t) != onPort || r.Stats().Events[engine.DeviceLost] != 0 {
			t.Errorf("after %q: %d drops, %v by tile and %d on the port; %v", injury, total, byTile, portDrops(t)-onPort, r.Stats().Events)
		}
	}
}
