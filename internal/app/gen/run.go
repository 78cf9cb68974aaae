package gen

import (
	"cmp"
	"context"
	"math"
	"time"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
)

const (
	// overtime lets a paced run send what was due just before its end.
	overtime = 50 * time.Millisecond
	// replyTimeout is the silence after which the missing replies are lost.
	replyTimeout = 500 * time.Millisecond
)

// A Plan is the pace and the length of a run. Zero means no limit.
type Plan struct {
	Rate     uint64 // packets a second, of all tiles together
	Count    uint64
	Duration time.Duration
}

// A Result is what a run did.
type Result struct {
	Sent uint64 `json:"sent"`
	// Refused counts the packets that the device or the kernel would not send.
	Refused uint64  `json:"refused"`
	Seconds float64 `json:"seconds"`
	Rate    float64 `json:"rate"`
	// Echo is nil unless replies came or were expected.
	Echo *Echo `json:"echo,omitempty"`
}

// Echo describes the replies to a run.
type Echo struct {
	Answered   uint64     `json:"answered"`
	Lost       uint64     `json:"lost"`
	Duplicates uint64     `json:"duplicates"`
	Reordered  uint64     `json:"reordered"`
	RoundTrips RoundTrips `json:"round_trip_us"`
}

// Held reports whether the run kept within 1% of a rate.
func (r *Result) Held(rate uint64) bool { return r.Rate >= 0.99*float64(rate) }

// limits returns the most packets, and the longest time, that a plan allows.
func (p Plan) limits() (count uint64, longest time.Duration) {
	const never = math.MaxInt64 / 2
	count, longest = cmp.Or(p.Count, math.MaxUint64), min(cmp.Or(p.Duration, never), never)
	if p.Rate == 0 || p.Duration == 0 {
		return count, longest
	}
	return min(count, packetsBy(longest-1, p.Rate)), longest + overtime
}

// Run sends until the plan or ctx ends, and then waits for replies. Sequence
// numbers go on from the run before.
func (g *Generator) Run(ctx context.Context, plan Plan) (r Result, err error) {
	if plan.Rate > MaxRate {
		return r, invalid("rate is %d and must be at most %d", plan.Rate, MaxRate)
	}
	sentBefore, repliesBefore := g.drainSends(), g.replies.Counts()
	start, made, err := g.produce(ctx, plan)
	r.Sent = g.drainSends() - sentBefore
	r.Refused = made - min(r.Sent, made)
	elapsed := g.clock.now() - start
	if plan.Rate != 0 { // the last packet has an interval too
		elapsed = max(elapsed, timeOf(made, plan.Rate))
	}
	r.Seconds, r.Rate = elapsed.Seconds(), float64(r.Sent)/elapsed.Seconds()
	if plan.Duration != 0 { // so that ten seconds at one a second take ten, and not nine
		select {
		case <-time.After(start + min(elapsed, plan.Duration) - g.clock.now()):
		case <-ctx.Done():
		}
	}
	if g.cfg.Echo || g.listening && g.answered() > 0 {
		r.Echo = g.collect(r.Sent, repliesBefore)
	}
	return r, err
}

func (g *Generator) produce(ctx context.Context, plan Plan) (start time.Duration, made uint64, err error) {
	start = g.clock.now()
	onTiles(g.workers, func(_ int, w *worker) { w.runStart, w.roundTrips = start, histogram{} })
	count, longest := plan.limits()
	ended := make(chan error, len(g.senders))
	start = g.clock.now()
	onTiles(g.senders, func(i int, w *worker) {
		// A tile that wakes late starts late, rather than with a burst.
		now := w.clock.now()
		w.pacer = pacer{share{uint64(i), uint64(len(g.senders)), uint64(g.cfg.Flows)}, plan.Rate, now}
		w.made, w.quota, w.deadline, w.progress, w.ended = 0, w.pacer.of(count), now+longest, now, ended
		w.tile.Sender().WaitForKernel()
		w.tile.SetProducer(w)
	})
	for left := len(g.senders); left > 0 && err == nil && ctx.Err() == nil; left-- {
		select {
		case err = <-ended:
		case <-ctx.Done():
		}
	}
	onTiles(g.senders, func(_ int, w *worker) { w.ended = nil })
	for _, w := range g.senders {
		made += w.made
	}
	return start, made, err
}

// drainSends waits for the rings to empty, and returns all that has been sent.
func (g *Generator) drainSends() (sent uint64) {
	counts := make([]uint64, len(g.senders))
	onTiles(g.senders, func(i int, w *worker) {
		w.tile.DrainSends()
		counts[i] = w.tile.Sender().Counts().Sent
	})
	for _, n := range counts {
		sent += n
	}
	return sent
}

func (g *Generator) answered() (n uint64) {
	for _, w := range g.workers {
		<-w.tile.Do(func() { n += w.roundTrips.count })
	}
	return n
}

func (g *Generator) collect(sent uint64, before stamp.Counts) *Echo {
	for seen, since := uint64(0), g.clock.now(); seen < sent && g.clock.now()-since < replyTimeout; time.Sleep(2 * time.Millisecond) {
		if n := g.answered(); n > seen {
			seen, since = n, g.clock.now()
		}
	}
	all := new(histogram)
	for _, w := range g.workers {
		<-w.tile.Do(func() { all.merge(&w.roundTrips) })
	}
	after := g.replies.Counts()
	return &Echo{
		Answered: all.count, Lost: sent - min(all.count, sent), RoundTrips: all.percentiles(),
		Duplicates: after.Duplicates - before.Duplicates, Reordered: after.Reordered - before.Reordered,
	}
}
