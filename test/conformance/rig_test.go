package conformance

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// A delivery is what a handler saw of a packet.
type delivery struct {
	flow     string
	src, dst netip.AddrPort
	encap    tile.Encap
	key      uint32
	notUDP   bool
	payload  string
}

var encapOf = map[testframe.Tunnel]tile.Encap{
	testframe.GRE: tile.EncapGRE, testframe.GREEthernet: tile.EncapGREEthernet,
	testframe.ERSPAN1: tile.EncapERSPAN, testframe.ERSPAN2: tile.EncapERSPAN,
	testframe.ERSPAN3: tile.EncapERSPAN, testframe.ERSPAN3Platform: tile.EncapERSPAN,
	testframe.VXLAN: tile.EncapVXLAN, testframe.Geneve: tile.EncapGeneve, testframe.GeneveIP: tile.EncapGeneve,
}

func deliveryOf(rule string, s testframe.Spec) delivery {
	s = s.Filled()
	return delivery{flow: rule, src: s.Src, dst: s.Dst, encap: encapOf[s.Tunnel], key: s.Key, payload: string(s.Payload)}
}

// A rig is a running engine that records what it delivers.
type rig struct {
	*engine.Engine
	t *testing.T

	mu     sync.Mutex
	got    []delivery
	events []engine.Event
}

func (s *site) start(t *testing.T, adjust func(*engine.Config), rules ...string) *rig {
	t.Helper()
	r, cfg := &rig{t: t}, s.cfg
	cfg.RingSize, cfg.KeepLimit, cfg.SendRingSize = 1024, 64, 256
	cfg.OnEvent = func(e engine.Event) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.events = append(r.events, e)
	}
	if s.other != nil {
		cfg.Interface, cfg.Interfaces = s.other.name, []string{cfg.Interface}
	}
	if adjust != nil {
		adjust(&cfg)
	}
	var err error
	r.Engine, err = engine.Open(cfg)
	testutil.Check(t, err)
	t.Cleanup(func() {
		if stats := r.stop(); t.Failed() {
			t.Logf("%+v\n%+v\n%v", r.Info(), stats, r.events)
		}
	})
	testutil.Check(t, r.Start())
	for _, rule := range rules {
		r.record(rule)
	}
	return r
}

func (r *rig) add(rule string, h tile.Handler) *engine.Flow {
	r.t.Helper()
	f, err := r.AddFlow(engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return h }})
	testutil.Check(r.t, err)
	return f
}

func (r *rig) record(rule string) *engine.Flow {
	r.t.Helper()
	return r.add(rule, r.recorder(rule))
}

func (r *rig) recorder(rule string) tile.Handler {
	return r.recorderOf(func(*tile.Batch, *tile.Packet) string { return rule })
}

func (r *rig) recorderOf(rule func(*tile.Batch, *tile.Packet) string) tile.Handler {
	return func(b *tile.Batch) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, p := range b.Packets() {
			tunnel, _ := p.Tunnel()
			r.got = append(r.got, delivery{rule(b, &p), p.Src(), p.Dst(), p.Encap(), tunnel.Key, !p.IsUDP(), string(p.Payload())})
		}
	}
}

// expect waits for exactly these deliveries, in any order, and forgets them.
// One too many that comes later is found by the next expect, or by stop.
func (r *rig) expect(want ...delivery) {
	r.t.Helper()
	difference := map[delivery]int{}
	for _, d := range want {
		difference[d]--
	}
	defer func() {
		maps.DeleteFunc(difference, func(_ delivery, n int) bool { return n == 0 })
		for _, d := range slices.Collect(maps.Keys(difference))[:min(len(difference), 10)] {
			r.t.Errorf("%+d of %s: %v to %v, %v, key %d, %d bytes: %.40q", difference[d], d.flow, d.src, d.dst, d.encap, d.key, len(d.payload), d.payload)
		}
	}()
	n := 0
	testutil.Eventually(r.t, fmt.Sprint(len(want), " deliveries"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, d := range r.got {
			difference[d]++
		}
		n, r.got = n+len(r.got), nil
		return n >= len(want)
	})
}

func (r *rig) awaitStats(what string, done func(engine.Stats) bool) {
	r.t.Helper()
	testutil.Eventually(r.t, what, func() bool { return done(r.Stats()) })
}

// stop closes the engine and checks the law of counts.
func (r *rig) stop() engine.Stats {
	r.t.Helper()
	testutil.Check(r.t, r.Close())
	r.expect()
	s := r.Stats()
	if inEngine := sum(s.Drops) - lostBefore(s.Drops); s.Received != s.Delivered+inEngine {
		r.t.Errorf("received %d, but delivered %d and dropped %d", s.Received, s.Delivered, inEngine)
	}
	return s
}

func lostBefore(drops map[string]uint64) uint64 {
	return drops["out_of_buffer"] + drops["xdp_ring"] + drops["socket_buffer"]
}

func sum(counts map[string]uint64) (n uint64) {
	for _, count := range counts {
		n += count
	}
	return n
}

// stream returns n numbered datagrams for a rule, from many source ports.
func stream(rule string, base testframe.Spec, n int) (frames [][]byte, want []delivery) {
	base = base.Filled()
	for i := range n {
		s := base
		s.Src, s.Payload = at(base.Src.Addr(), uint16(10000+i%1000)), fmt.Appendf(slices.Clone(base.Payload), "number %d", i)
		frames, want = append(frames, s.Build()), append(want, deliveryOf(rule, s))
	}
	return frames, want
}
