package gen

import (
	"context"
	"errors"
)

// probe makes sure of an echo before anything is flooded.
var probe = Plan{Rate: 100, Count: 5}

// ErrNoEcho means that replies were expected, and none came.
var ErrNoEcho = errors.New("no reply came; the target must echo each payload, as `millrace run --output echo` does")

// A Trial is one step of a search.
type Trial struct {
	// Asked is its rate; 0 is as fast as possible.
	Asked uint64 `json:"asked"`
	// Passed says that the rate was held, and every packet answered.
	Passed bool `json:"passed"`
	Result
}

// A Search is the outcome of a search for the highest rate with no loss.
type Search struct {
	// Rate is that of the fastest trial that passed, or 0.
	Rate   uint64  `json:"rate"`
	Trials []Trial `json:"trials"`
}

// A Runner is [Generator.Run], of a generator that expects an echo.
type Runner func(context.Context, Plan) (Result, error)

// FindRate runs the first plan and, unless that passes, halves the range of
// rates below it until it is within 1%. If ctx ends, it returns what it has.
func FindRate(ctx context.Context, run Runner, first Plan, report func(Trial)) (s Search, err error) {
	if r, err := run(ctx, probe); err != nil || ctx.Err() != nil {
		return s, err
	} else if r.Echo.Answered == 0 {
		return s, ErrNoEcho
	}
	for plan, tooFast := first, uint64(0); ; plan.Rate = (s.Rate + tooFast) / 2 {
		r, err := run(ctx, plan)
		if err != nil || ctx.Err() != nil {
			return s, err
		}
		t := Trial{plan.Rate, r.Sent > 0 && r.Refused == 0 && r.Echo.Lost == 0 && r.Held(plan.Rate), r}
		s.Trials = append(s.Trials, t)
		report(t)
		reached := plan.Rate
		if reached == 0 || !r.Held(plan.Rate) {
			reached = uint64(r.Rate)
		}
		if t.Passed {
			s.Rate = reached
		} else {
			tooFast = reached
		}
		if tooFast <= s.Rate+max(s.Rate/100, 1) {
			return s, nil
		}
	}
}
