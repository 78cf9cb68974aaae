package main

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

// Prometheus panics at a negative count, and at a label that is not UTF-8.
func FuzzLine(f *testing.F) {
	for _, line := range []string{"a:1|c\n", "a:-1|c", "a:NaN|c", "\xff:1|c", ":1|c", "a:1|g", "a\"}\\:2|c", ""} {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		registry := prometheus.NewPedanticRegistry()
		newCounters(registry).add(line, map[string]prometheus.Counter{})
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		refused, counted := families[0].Metric[0].Counter.GetValue() == 1, len(families) == 2
		if refused == counted {
			t.Errorf("the line must be either counted or refused: %v", families)
		}
	})
}
