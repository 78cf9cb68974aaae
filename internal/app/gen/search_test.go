package gen

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// path models a sender and an echo that each have a top rate.
func path(sender, echo uint64) Runner {
	return func(_ context.Context, p Plan) (Result, error) {
		sent := min(cmp.Or(p.Rate, sender), sender)
		return Result{Sent: sent, Rate: float64(sent), Echo: &Echo{Answered: min(sent, echo), Lost: sent - min(sent, echo)}}, nil
	}
}

func TestSearchFindsTheLimit(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	rate := func() uint64 { return 1 + random.Uint64N(1<<random.IntN(28)) }
	for range 2000 {
		sender, echo, asked := rate(), rate(), rate()*random.Uint64N(2)
		s, err := FindRate(t.Context(), path(sender, echo), Plan{Rate: asked}, func(Trial) {})
		want := float64(min(sender, echo, cmp.Or(asked, sender)))
		if err != nil || math.Abs(float64(s.Rate)-want) > want/99+1 || len(s.Trials) > 40 {
			t.Fatalf("sender %d, echo %d, asked %d: found %d in %d trials: %v", sender, echo, asked, s.Rate, len(s.Trials), err)
		}
	}
}

func TestSearchDoesNotFloodASilentTarget(t *testing.T) {
	if s, err := FindRate(t.Context(), path(1e6, 0), Plan{}, func(Trial) {}); !errors.Is(err, ErrNoEcho) || len(s.Trials) != 0 {
		t.Errorf("%d trials, and then %v", len(s.Trials), err)
	}
}

func TestPercentilesAreWithinOnePercent(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	for scale := range 48 {
		var halves [2]histogram
		var all []time.Duration
		for i := range 1000 {
			all = append(all, time.Duration(random.Int64N(1<<scale)))
			halves[i%2].add(all[i])
		}
		h := new(histogram)
		h.merge(&halves[0])
		h.merge(&halves[1])
		slices.Sort(all)
		for q, want := range map[float64]time.Duration{0.5: all[499], 0.99: all[989], 1: all[999]} {
			if got := h.quantile(q); got < want || got > want+want/100 || h.least != all[0] {
				t.Fatalf("quantile %v is %d, want %d; the least is %d, want %d", q, got, want, h.least, all[0])
			}
		}
	}
}
