package main

import (
	"errors"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/metrics"
	"github.com/millrace-io/millrace/tile"
)

var crossCoreBenchmarks = []benchmark{
	{"mlx5_rx_other_core", false, withEngine(otherCore)},
	{"mlx5_rx_scraped", false, withEngine(scraped)},
}

// A liveEngine is a whole engine on the software NIC, which the benchmark's own
// goroutine drives from another core.
type liveEngine struct {
	*engine.Engine
	same *receiver // the same job on one core
	card *softnic.Card

	held, filled atomic.Bool
	took         atomic.Int64
	start        time.Time // these two are the tile's
	seen         int
}

func withEngine(run func(*session, *liveEngine) (result, error)) func(*session) (result, error) {
	return pinned(func(s *session) (r result, err error) {
		cpus, _ := affinity.Allowed()
		if len(cpus) < 2 {
			return r, skipped("needs two CPUs")
		}
		l := &liveEngine{same: newReceiver(receiveJob{payload: 18}), card: softnic.New(softnic.Config{})}
		defer l.same.close()
		defer func() { err = errors.Join(err, l.card.Close()) }()
		simulated := engine.Config{CPUs: cpus[:1], AlwaysSpin: true}
		simulated.Interface = seam.Plug(&simulated, l.card)
		if l.Engine, err = engine.Open(simulated); err != nil {
			return r, err
		}
		defer l.Close()
		_, err = l.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: 9000}, NewHandler: func(int) tile.Handler { return l.handle }})
		if err = errors.Join(err, l.Start()); err != nil {
			return r, err
		}
		return run(s, l)
	})
}

const crossCoreLap = 4096 - 64

// handle holds a lap's first packet until the card has written the rest.
func (l *liveEngine) handle(b *tile.Batch) {
	if l.start.IsZero() {
		for l.held.Store(true); !l.filled.Load(); {
			continue
		}
		l.start, l.seen = time.Now(), 0
		return
	}
	l.same.handle(b)
	if l.seen += len(b.Packets()); l.seen == crossCoreLap {
		took := time.Since(l.start)
		l.start = time.Time{}
		l.took.Store(int64(took))
	}
}

func (l *liveEngine) lap() time.Duration {
	l.held.Store(false)
	l.filled.Store(false)
	l.took.Store(0)
	for l.card.Receive(l.same.card.script.packets[0].frame); !l.held.Load(); {
		continue
	}
	for range crossCoreLap {
		l.card.Receive(l.same.card.script.packets[0].frame)
	}
	for l.filled.Store(true); l.took.Load() == 0; {
		continue
	}
	return time.Duration(l.took.Load())
}

// cost is the mean of the laps of a period, less the slowest hundredth, which the
// machine's other work accounts for.
func (l *liveEngine) cost(period time.Duration) (float64, error) {
	var laps []time.Duration
	for start := time.Now(); time.Since(start) < period; {
		laps = append(laps, l.lap())
	}
	slices.Sort(laps)
	laps = laps[:len(laps)-len(laps)/100]
	var sum time.Duration
	for _, d := range laps {
		sum += d
	}
	return float64(sum) / float64(len(laps)*crossCoreLap), nil
}

func otherCore(_ *session, l *liveEngine) (result, error) {
	r, err := alternate(21, func() (float64, error) { return l.cost(50 * time.Millisecond) }, func() (float64, error) {
		ns, _, err := medianLap(l.same, 100)
		return ns / float64(l.same.job.lap()), err
	})
	r.Note = "against frames in the tile's own cache"
	return r, err
}

func scraped(_ *session, l *liveEngine) (result, error) {
	const interval = 100 * time.Millisecond
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(l.Engine))
	r, err := alternate(41, func() (float64, error) {
		done := make(chan error, 1)
		time.AfterFunc(interval/2, func() {
			families, err := registry.Gather()
			for _, f := range families {
				err = errors.Join(err, expfmt.NewEncoder(io.Discard, expfmt.NewFormat(expfmt.TypeTextPlain)).Encode(f))
			}
			done <- err
		})
		ns, _ := l.cost(interval)
		return ns, <-done
	}, func() (float64, error) { return l.cost(interval) })
	r.Limit, r.Note = 1.02, "against no scrapes"
	return r, err
}
