package conformance

import (
	"slices"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

func smallRings(c *engine.Config) { c.RingSize, c.ReceiveBuffer = 64, 64<<10 }

// testOverload sends nothing after the flood, as some counters move only when
// another packet comes.
func testOverload(t *testing.T, s *site) {
	const each = 1500
	r := s.start(t, smallRings)
	blocked := make(chan struct{})
	unblock := sync.OnceFunc(func() { close(blocked) })
	defer unblock()
	r.add("udp:9000", func(*tile.Batch) { <-blocked })
	r.add("gre/udp:9000", func(*tile.Batch) { <-blocked })
	plain, _ := stream("", spec{}, each)
	gre, _ := stream("", spec{Tunnel: testframe.GRE}, each)
	s.wire.inject(t, append(plain, gre...)...)
	r.awaitStats("drops while the handlers are blocked", func(s engine.Stats) bool { return lostBefore(s.Drops) >= each })
	unblock()
	r.awaitStats("every packet to be counted", func(s engine.Stats) bool { return s.Delivered+sum(s.Drops) >= 2*each })
	if stats := r.stop(); stats.Delivered == 0 || stats.Delivered+lostBefore(stats.Drops) != 2*each || stats.Received != stats.Delivered {
		t.Errorf("offered %d; received %d, delivered %d, drops %v", 2*each, stats.Received, stats.Delivered, stats.Drops)
	}
}

// testKeep holds all the spares while many rings' worth go by, then sees that
// every one can be used again, and that held packets outlive the engine.
func testKeep(t *testing.T, s *site) {
	const limit, batch, batches = 8, 32, 40
	r := s.start(t, func(c *engine.Config) { c.RingSize, c.KeepLimit = 64, limit })
	var mu sync.Mutex
	var kept []tile.Kept
	var copies []string
	r.add("udp:9000", func(b *tile.Batch) {
		mu.Lock()
		defer mu.Unlock()
		for _, p := range b.Packets() {
			if k, ok := b.Keep(&p); ok {
				kept, copies = append(kept, k), append(copies, p.Src().String()+string(p.Payload()))
				if _, again := b.Keep(&p); again || !k.Time().Equal(b.Time(&p)) {
					t.Errorf("kept twice: %v; times %v and %v", again, k.Time(), b.Time(&p))
				}
			}
		}
	})
	frames, _ := stream("", spec{}, batch*batches)
	var sent uint64
	round := func() []tile.Kept {
		for part := range slices.Chunk(frames, batch) {
			s.wire.inject(t, part...)
			sent += batch
			r.awaitStats("a batch", func(s engine.Stats) bool { return s.Delivered == sent })
		}
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(kept)
	}
	first := round()
	tile.Release(first...)
	second := round()[len(first):]
	tile.Release(first...) // stale, so it must not free what the second round holds
	if third := round(); len(first) < limit || len(second) != len(first) || len(third) != 2*len(first) {
		t.Errorf("kept %d, then %d, then %d more", len(first), len(second), len(third)-len(first)-len(second))
	}
	r.stop()
	for i, k := range second {
		if got := k.Src().String() + string(k.Payload()); got != copies[len(first)+i] {
			t.Errorf("a kept packet changed from %q to %q", copies[len(first)+i], got)
		}
	}
	tile.Release(second...)
}

func testFlowsComeAndGo(t *testing.T, s *site) {
	r := s.start(t, nil, "udp:9000")
	steady, wantSteady := stream("udp:9000", spec{}, 100)
	passing := []route{{"udp:9001", spec{Dst: at(host4, 9001)}}, {"gre/udp:9000", spec{Tunnel: testframe.GRE}}}
	if s.portable() {
		passing[1] = route{"vxlan/udp:9000", spec{Tunnel: testframe.VXLAN}}
	}
	for _, c := range slices.Repeat(passing, 3) {
		frames, want := stream(c.rule, c.spec, 100)
		var traffic sync.WaitGroup
		traffic.Go(func() { s.wire.inject(t, steady...) })
		f := r.record(c.rule)
		traffic.Wait()
		s.wire.inject(t, frames...)
		traffic.Go(func() { s.wire.inject(t, steady...) })
		testutil.Check(t, f.Close()) // it delivers what is queued
		traffic.Wait()
		s.wire.inject(t, frames[:10]...)
		r.expect(slices.Concat(want, wantSteady, wantSteady)...)
	}
	var unwanted uint64
	if !s.steers() {
		unwanted = 6 * 10 // the frames for closed flows
	}
	if stats := r.stop(); sum(stats.Drops) != unwanted || s.card != nil && s.card.Rules() != 0 {
		t.Errorf("drops: %v", stats.Drops)
	}
}
