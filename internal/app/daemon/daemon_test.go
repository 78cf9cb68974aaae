package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"go.uber.org/zap"
	"pgregory.net/rapid"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/app/privilege"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/tile"
)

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
	d, err := Start(t.Context(), Config{Engine: simulated, Flows: inForce, Env: output.Env{Log: zap.NewNop()}})
	if err != nil {
		t.Fatal(err)
	}
	var offered uint64
	const reloads = 100
	for seed := range reloads {
		flows := append(rapid.SliceOfN(others, 0, 3).Example(seed), Flow{Name: fmt.Sprint(seed % 3), Rule: standing, Outputs: file(fmt.Sprint(seed % 4))})
		result := make(chan error)
		go func() {
			result <- d.Reload(t.Context(), func() (Revision, error) { return Revision{Flows: flows}, nil })
		}()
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
			if r := d.running[f.Label()]; fmt.Sprint(r.Flow) != fmt.Sprint(f) || len(d.Engine.Stats().Flows) != len(inForce) {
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

func TestOnlyFlowsThatDifferAreChanged(t *testing.T) {
	count := []output.Spec{testutil.Must(output.Parse("count"))}
	named := func(name, rule string) Flow { return Flow{Name: name, Rule: flow.MustParse(rule)} }
	card := softnic.New(softnic.Config{})
	defer card.Close()
	cfg := Config{
		Flows: []Flow{named("same", "udp:1"), named("rule", "udp:2"), named("name", "udp:3"), named("outputs", "udp:4"), named("gone", "udp:5")},
		Env:   output.Env{Log: zap.NewNop()},
	}
	cfg.Engine.Interface = seam.Plug(&cfg.Engine, card)
	d := testutil.Must(Start(t.Context(), cfg))
	defer func() { testutil.Check(t, d.Stop()) }()
	c := d.diff([]Flow{named("renamed", "udp:3"), named("rule", "udp:6"), {Name: "outputs", Rule: flow.MustParse("udp:4"), Outputs: count}, named("same", "udp:1")})
	var got string
	for _, f := range c.added {
		got += " +" + f.Name
	}
	for _, f := range c.removed {
		got += " -" + f.Name()
	}
	if want := " +renamed +rule +outputs -rule -name -outputs -gone"; got != want {
		t.Errorf("got%s, want%s", got, want)
	}
}

// A stubOutput has only a handler.
type stubOutput struct {
	output.Output
	handler tile.Handler
}

func (s stubOutput) NewHandler(string, int) tile.Handler { return s.handler }

func TestHandlersAddNothing(t *testing.T) {
	calls := 0
	own := stubOutput{handler: func(*tile.Batch) { calls++ }}
	if h := new(Daemon).newHandler([]output.Output{stubOutput{}, own}, "", 0); reflect.ValueOf(h).Pointer() != reflect.ValueOf(own.handler).Pointer() {
		t.Error("a single output's handler is wrapped")
	}
	both, batch := new(Daemon).newHandler([]output.Output{own, own}, "", 0), new(tile.Batch)
	if n := testing.AllocsPerRun(99, func() { both(batch) }); n != 0 || calls != 200 {
		t.Errorf("%v allocations a batch, and %d calls for 100 batches", n, calls)
	}
}

func TestCapabilitiesSuitEveryPort(t *testing.T) {
	got := neededCapabilities(Config{}, []engine.PortInfo{{Backend: engine.Socket}, {Backend: engine.AFXDP}, {Backend: engine.MLX5}})
	if want := privilege.NetRaw | privilege.NetAdmin | privilege.BPF; got&^privilege.IPCLock != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestOnlyTunnelsOverIPKeepRawSockets(t *testing.T) {
	for text, want := range map[string]bool{"vxlan": false, "geneve/udp:53,port=7000": false, "gre": true, "erspan/udp:53": true} {
		cfg := Config{Reloadable: true, Flows: []Flow{{Rules: []flow.Rule{flow.MustParse("udp:1"), flow.MustParse(text)}}}}
		if got := neededCapabilities(cfg, nil)&privilege.NetRaw != 0; got != want {
			t.Errorf("%s keeps CAP_NET_RAW: %v", text, got)
		}
	}
}

func TestAwaitReleasesALateResult(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	unstick, released := make(chan struct{}), make(chan int)
	_, err := Await(ctx, func() (int, error) {
		cancel()
		<-unstick
		return 7, nil
	}, func(n int) error {
		released <- n
		return nil
	})
	close(unstick)
	if n := <-released; n != 7 || !errors.Is(err, context.Canceled) {
		t.Errorf("released %d, and returned %v", n, err)
	}
}
