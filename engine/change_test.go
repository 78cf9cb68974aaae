package engine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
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
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

func flowsOnPorts(first, n int) (configs []engine.FlowConfig) {
	for port := first; port < first+n; port++ {
		configs = append(configs, engine.FlowConfig{Rule: flow.Rule{Port: uint16(port)}, NewHandler: always(func(*tile.Batch) {})})
	}
	return configs
}

func TestAReplacementCarriesOnTheCounts(t *testing.T) {
	b := newBench(t, engine.Config{Tiles: 2})
	b.check(b.Start())
	var f *engine.Flow
	var got, flushed [3]atomic.Int32
	for i, port := range []uint16{1, 1, 2} { // a new handler, then a new rule too
		change := engine.Change{Add: []engine.FlowConfig{{Name: "feed", Rule: flow.Rule{Port: port}, FlushInterval: time.Hour, NewHandler: always(func(batch *tile.Batch) {
			got[i].Add(int32(len(batch.Packets())))
			flushed[i].Add(int32(1 - min(1, len(batch.Packets()))))
		})}}}
		if f != nil {
			change.Remove = []*engine.Flow{f, f}
		}
		f = testutil.Must(b.Apply(t.Context(), change))[0]
		if i > 0 && flushed[i-1].Load() != 2 {
			t.Errorf("flow %d had %d last batches on two tiles", i-1, flushed[i-1].Load())
		}
		b.send(port, port)
		want := engine.FlowStats{Name: "feed", Delivered: uint64(2*i + 2), Bytes: uint64(2*i + 2)}
		if s := b.awaitReceived(want.Delivered); !slices.Equal(s.Flows, []engine.FlowStats{want}) || got[i].Load() != 2 {
			t.Errorf("flow %d got %d: %v", i, got[i].Load(), s.Flows)
		}
	}
	b.send(2)
	b.check(f.Close())
	if s := f.Stats(); s.Delivered != 7 || len(b.Stats().Flows) != 0 || b.card.Rules() != 0 {
		t.Errorf("the closed flow counts %+v, and %d rules are left", s, b.card.Rules())
	}
}

func TestAChangeThatFailsLeavesTheOldFlows(t *testing.T) {
	b := newBench(t, engine.Config{})
	b.check(b.Start())
	old := testutil.Must(b.AddFlows(flowsOnPorts(1, 3)...))
	rules := b.card.Rules()
	foreign := newEngineFlow(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	renamed := flowsOnPorts(4, 1)
	renamed[0].Name = "udp:3"
	for i, c := range []struct {
		ctx    context.Context
		change engine.Change
		fail   int // the card's call that fails, from now
		want   error
	}{
		{t.Context(), engine.Change{Remove: old[:2], Add: flowsOnPorts(2, 2)}, 0, engine.ErrConfig},
		{t.Context(), engine.Change{Remove: old[:2], Add: renamed}, 0, engine.ErrConfig},
		{t.Context(), engine.Change{Remove: []*engine.Flow{old[0], foreign}}, 0, engine.ErrConfig},
		{t.Context(), engine.Change{Remove: old, Add: flowsOnPorts(2, 1<<14)}, 0, engine.ErrConfig},
		{t.Context(), engine.Change{Remove: old, Add: flowsOnPorts(2, 600)}, 1000, unix.ENOSPC},
		{ended, engine.Change{Remove: old}, 0, context.Canceled},
	} {
		if c.fail > 0 {
			b.card.FailCall(c.fail, unix.ENOSPC)
		}
		if _, err := b.Apply(c.ctx, c.change); !errors.Is(err, c.want) || b.card.Rules() != rules {
			t.Errorf("change %d: %v, with %d rules of %d", i, err, b.card.Rules(), rules)
		}
		b.send(1, 2, 3, 4)
		s := b.awaitReceived(uint64(3 * (i + 1)))
		if len(s.Flows) != 3 || slices.ContainsFunc(s.Flows, func(f engine.FlowStats) bool { return f.Delivered != uint64(i+1) }) {
			t.Errorf("after change %d: %v", i, s.Flows)
		}
	}
}

func newEngineFlow(t *testing.T) *engine.Flow {
	card := softnic.New(softnic.Config{})
	return benchOn(t, engine.Config{}, card, card).add(1, func(*tile.Batch) {})
}

// A slowCard holds up every command while its gate is locked.
type slowCard struct {
	*softnic.Card
	gate    sync.RWMutex
	waiting atomic.Int32
}

type slowKernel struct {
	sys.Kernel
	card *slowCard
}

func (c *slowCard) Kernel() sys.Kernel { return slowKernel{c.Card.Kernel(), c} }

func (k slowKernel) Ioctl(fd int, request uint, arg []byte) error {
	k.card.waiting.Add(1)
	k.card.gate.RLock()
	k.card.waiting.Add(-1)
	defer k.card.gate.RUnlock()
	return k.Kernel.Ioctl(fd, request, arg)
}

func TestNothingWaitsForAStuckChange(t *testing.T) {
	for name, want := range map[string]error{"cancel": context.Canceled, "close": engine.ErrClosed} {
		t.Run(name, func(t *testing.T) {
			card := &slowCard{Card: softnic.New(softnic.Config{})}
			b := benchOn(t, engine.Config{}, card.Card, card)
			release := make(chan struct{})
			b.add(1, func(*tile.Batch) { <-release })
			b.check(b.Start())
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			card.gate.Lock()
			result := make(chan error)
			go func() {
				_, err := b.Apply(ctx, engine.Change{Add: flowsOnPorts(2, 10000)})
				result <- err
			}()
			testutil.Eventually(t, "the change to reach the card", func() bool { return card.waiting.Load() > 0 })
			if s := b.Stats(); len(s.Flows) != 1 || b.Health() != nil || b.Info().Backend != engine.MLX5 {
				t.Errorf("during the change: %+v", s)
			}
			if name == "cancel" {
				b.send(1)
				testutil.Eventually(t, "the stall to be seen", func() bool { return b.Health() != nil })
				cancel()
			} else {
				go b.Close()
				b.check(ignore(b.Start(), engine.ErrClosed)) // it returns once Close has begun
			}
			calls := card.Calls()
			close(release)
			card.gate.Unlock()
			if err := <-result; !errors.Is(err, want) || card.Calls()-calls > 2000 || len(b.Stats().Flows) != 1 {
				t.Errorf("%v, after %d more commands", err, card.Calls()-calls)
			}
		})
	}
}

func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return fmt.Errorf("got %v, want %w", err, expected)
}

// The card's commands are the slow part of a change, and can be counted exactly.
func TestAChangeCostsByItsSize(t *testing.T) {
	b := newBench(t, engine.Config{})
	b.check(b.Start())
	commands := func(c engine.Change) (n int, added []*engine.Flow) {
		before := b.card.Rules()
		added = testutil.Must(b.Apply(t.Context(), c))
		return b.card.Rules() - before, added
	}
	allocations := func() float64 {
		return testing.AllocsPerRun(20, func() { b.check(b.add(60000, func(*tile.Batch) {}).Close()) })
	}
	alone := allocations()
	made, flows := commands(engine.Change{Add: flowsOnPorts(1, 4000)})
	if beside := allocations(); beside > 2*alone {
		t.Errorf("one flow takes %v allocations alone, and %v beside 4,000", alone, beside)
	}
	if removed, _ := commands(engine.Change{Remove: flows[:2000]}); removed != -made/2 {
		t.Errorf("4,000 flows made %d rules, and removing half changed that by %d", made, removed)
	}
}

// Random changes come from several goroutines, while every port has traffic.
func TestChangesAtRandomKeepTheCounts(t *testing.T) {
	const workers, portsEach = 3, 6
	b := newBench(t, engine.Config{Tiles: 2})
	b.check(b.Start())
	var handled, offered atomic.Uint64
	var changing sync.WaitGroup
	for w := range workers {
		changing.Go(func() {
			random := rand.New(rand.NewPCG(uint64(w), 7))
			open := map[uint16]*engine.Flow{}
			for range 60 {
				var change engine.Change
				for port := uint16(1 + w*portsEach); port <= uint16((w+1)*portsEach); port++ {
					if random.IntN(2) == 0 {
						continue
					}
					if f := open[port]; f != nil {
						change.Remove = append(change.Remove, f)
						delete(open, port)
					}
					if random.IntN(3) > 0 {
						rule := flow.Rule{Port: port, Addr: []netip.Addr{{}, netip.IPv4Unspecified()}[random.IntN(2)]}
						change.Add = append(change.Add, engine.FlowConfig{Rule: rule, NewHandler: always(func(batch *tile.Batch) {
							for _, p := range batch.Packets() {
								if handled.Add(1); p.Dst().Port() != port {
									t.Errorf("the flow of port %d got a packet for %v", port, p.Dst())
								}
							}
						})})
					}
				}
				for _, f := range testutil.Must(b.Apply(t.Context(), change)) {
					open[f.Rule().Port] = f
				}
				for port := range open {
					b.send(port)
					offered.Add(1)
				}
			}
		})
	}
	changing.Wait()
	b.check(b.Close())
	if s := b.Stats(); s.Delivered != offered.Load() || handled.Load() != offered.Load() {
		t.Errorf("offered %d and handled %d: %+v", offered.Load(), handled.Load(), s)
	}
}

func TestTwoEnginesGetDifferentCPUsOrAWarning(t *testing.T) {
	allowed := testutil.Must(affinity.Allowed())
	taken := map[int]bool{}
	for range len(allowed) + 1 {
		card := softnic.New(softnic.Config{})
		info := benchOn(t, engine.Config{}, card, card).Info()
		warned := slices.ContainsFunc(info.Warnings, func(w string) bool { return strings.Contains(w, "another engine") })
		if full := len(taken) == len(allowed); warned != full || taken[info.CPUs[0]] != full {
			t.Errorf("CPUs %v are taken, and the next engine has %v: %q", taken, info.CPUs, info.Warnings)
		}
		taken[info.CPUs[0]] = true
	}
}
