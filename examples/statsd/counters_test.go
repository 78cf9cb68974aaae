package main

import (
	"bytes"
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millrace-io/millrace/tile/tiletest"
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

func FuzzHandler(f *testing.F) {
	for _, payload := range []string{"a:1|c\nb:2|c\na:3|c", "a:-1|c\n\n\xff:1|c", ""} {
		f.Add([]byte(payload))
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		registry := prometheus.NewPedanticRegistry()
		c := newCounters(registry)
		tl := tiletest.New(t, c.newHandler(0))
		tl.Deliver(tiletest.Packet{Payload: payload})
		if _, err := registry.Gather(); err != nil {
			t.Fatal(err)
		}
		for name := range c.byName { // one that pointed into the packet would now be poison
			if !bytes.Contains(payload, []byte(name)) {
				t.Errorf("the name %q was never sent", name)
			}
		}
	})
}

func TestTilesAddToOneCounter(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	c := newCounters(registry)
	for id := range 2 {
		tiletest.New(t, c.newHandler(id)).Deliver(slices.Repeat([]tiletest.Packet{{Payload: []byte("a:1|c\na:2|c")}}, 2)...)
	}
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	if totals := families[1].Metric; len(totals) != 1 || totals[0].Counter.GetValue() != 12 {
		t.Errorf("got %v, want one counter of 12", totals)
	}
}
