package main

import (
	"os/exec"
	"slices"
	"time"
)

// A result is our cost and a peer's for one job, measured in the same run.
type result struct {
	Ours  float64 `json:"ours"`
	Peer  float64 `json:"peer"`
	Ratio float64 `json:"ratio"`
	Unit  string  `json:"unit"`
	Limit float64 `json:"limit,omitempty"` // the highest ratio that meets the target
	Note  string  `json:"note,omitempty"`
}

type benchmark struct {
	name  string
	quick bool // part of --quick
	run   func(s *session) (result, error)
}

type session struct {
	quick    bool
	isolated bool   // root, in a network namespace of its own
	dir      string // scratch
	millrace string // the built command
}

// skipped is the error of a benchmark that this machine cannot run.
type skipped string

func (s skipped) Error() string { return string(s) }

func needTools(names ...string) error {
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			return skipped("needs " + name)
		}
	}
	return nil
}

// alternate measures the two sides in turn. The ratio is the median of each
// round's, which cancels what drifts slowly on a shared machine.
func alternate(rounds int, ours, peer func() (float64, error)) (result, error) {
	return alternateWhile(func(done int) bool { return done < rounds }, ours, peer)
}

// alternateFor is alternate for as many rounds as fit in a period.
func alternateFor(period time.Duration, ours, peer func() (float64, error)) (result, error) {
	const fewestRounds = 11
	start := time.Now()
	return alternateWhile(func(done int) bool { return done < fewestRounds || time.Since(start) < period }, ours, peer)
}

func alternateWhile(more func(done int) bool, ours, peer func() (float64, error)) (result, error) {
	var ourCosts, peerCosts, ratios []float64
	for more(len(ratios)) {
		a, err := ours()
		if err != nil {
			return result{}, err
		}
		b, err := peer()
		if err != nil {
			return result{}, err
		}
		ourCosts = append(ourCosts, a)
		peerCosts = append(peerCosts, b)
		ratios = append(ratios, a/b)
	}
	return result{Ours: median(ourCosts), Peer: median(peerCosts), Ratio: median(ratios), Unit: "ns/packet"}, nil
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
