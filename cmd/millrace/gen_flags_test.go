package main

import (
	"strconv"
	"testing"

	"github.com/millrace-io/millrace/internal/app/gen"
)

func FuzzParseRate(f *testing.F) {
	for text, want := range map[string]uint64{"0": 0, "1": 1, "150k": 150_000, "14.88M": 14_880_000, "1e6": 1_000_000, "1000M": gen.MaxRate} {
		if got, err := parseRate(text); got != want || err != nil {
			f.Errorf("%s is %d, want %d: %v", text, got, want, err)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rate, err := parseRate(text)
		if again, _ := parseRate(strconv.FormatUint(rate, 10)); err == nil && (rate > gen.MaxRate || again != rate) {
			t.Fatalf("%q is %d, and then %d", text, rate, again)
		}
	})
}
