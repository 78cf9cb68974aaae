package daemon

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"pgregory.net/rapid"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/tile"
)

func TestSwapWaitsForTheHandler(t *testing.T) {
	var l lane
	var finished atomic.Bool
	next, entered := &target{tally: new(tally)}, make(chan struct{})
	l.swap(&target{tally: new(tally), handlers: []tile.Handler{func(*tile.Batch) {
		close(entered)
		for l.target.Load() != next {
			runtime.Gosched()
		}
		time.Sleep(10 * time.Millisecond) // a swap that does not wait returns meanwhile
		finished.Store(true)
	}}})
	go l.handle(new(tile.Batch))
	<-entered
	if l.swap(next); !finished.Load() {
		t.Error("swap returned while the old handler ran")
	}
}

func datagram(srcPort uint16) []byte {
	var template header.Template
	template.Set(&header.Spec{
		Src: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.1"), srcPort), Dst: netip.MustParseAddrPort("198.18.0.2:9000"),
		SrcMAC: [6]byte{2, 5: 1}, DstMAC: [6]byte{2, 5: 2},
	})
	frame := make([]byte, 128)
	n, _ := template.Write(frame, []byte("a payload of a kind"), sendring.NoOffload)
	return frame[:n]
}

// Whatever reloads do around it, each packet of a standing rule reaches one output.
func TestAnyReloadsKeepTheCounts(t *testing.T) {
	testutil.NoLeaks(t)
	dir := t.TempDir()
	file := func(name string) []output.Spec {
		spec, _ := output.Parse("json:" + filepath.Join(dir, name))
		return []output.Spec{spec}
	}
	standing := flow.MustParse("udp:9000")
	others := rapid.Custom(func(t *rapid.T) Flow {
		return Flow{
			Rule:    flow.MustParse(rapid.SampledFrom([]string{"udp:1", "udp:198.18.0.2:1", "udp:2", "gre", "gre/udp:3"}).Draw(t, "rule")),
			Outputs: file(rapid.SampledFrom([]string{"0", "1", "2", "3", "missing/4"}).Draw(t, "file")),
		}
	})
	card := softnic.New(softnic.Config{})
	defer card.Close()
	inForce := []Flow{{Rule: standing, Outputs: file("0")}}
	simulated := engine.Config{Tiles: 2, RingSize: 256}
	simulated.Interface = seam.Plug(&simulated, card)
	d, err := Start(Config{Engine: simulated, Flows: inForce, Env: output.Env{Log: zap.NewNop()}})
	if err != nil {
		t.Fatal(err)
	}
	var offered uint64
	const reloads = 100
	for seed := range reloads {
		flows := append(rapid.SliceOfN(others, 0, 3).Example(seed), Flow{Name: fmt.Sprint(seed % 3), Rule: standing, Outputs: file(fmt.Sprint(seed % 4))})
		result := make(chan error)
		go func() { result <- d.Reload(func() ([]Flow, []string, error) { return flows, nil, nil }) }()
		for port := range uint16(100) {
			if card.Offer(datagram(1+port), time.Now()) == softnic.Queued {
				offered++
			}
		}
		if _, err := d.gatherer().Gather(); err != nil {
			t.Error(err)
		}
		if <-result == nil {
			inForce = flows
		}
		for _, f := range inForce {
			if r := d.routes[f.Rule]; r == nil || fmt.Sprint(r.config) != fmt.Sprint(f) || len(d.Engine.Stats().Flows) != len(inForce) {
				t.Fatalf("after reloading %v, %v should be in force; the engine has %v", flows, inForce, d.Engine.Stats().Flows)
			}
		}
	}
	if err := d.Stop(); err != nil {
		t.Fatal(err)
	}
	var counted, written uint64
	s := d.Summary()
	for _, f := range s.Flows {
		counted += f.Delivered
	}
	for _, o := range s.Outputs {
		written += o.Sent
	}
	if offered == 0 || counted != offered || written != offered || d.reloads.applied == 0 || d.reloads.failed == 0 {
		t.Errorf("offered %d, counted %d, wrote %d; reloads %+v", offered, counted, written, d.reloads)
	}
}

func TestALaneAllocatesNothing(t *testing.T) {
	var l lane
	l.swap(&target{tally: new(tally), handlers: []tile.Handler{func(*tile.Batch) {}}})
	batch := new(tile.Batch)
	if n := testing.AllocsPerRun(100, func() { l.handle(batch) }); n != 0 {
		t.Errorf("%v allocations a batch", n)
	}
}
