package main

import (
	"bytes"
	"strconv"
	"sync"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/millrace-io/millrace/tile"
)

// Senders choose the names, so both their number and their length are bounded.
const maxNames, maxNameLength = 1000, 200

type counters struct {
	totals             *prometheus.CounterVec
	invalid, overLimit prometheus.Counter

	mu     sync.Mutex
	byName map[string]prometheus.Counter
}

func newCounters(registry prometheus.Registerer) *counters {
	with := promauto.With(registry)
	refused := with.NewCounterVec(prometheus.CounterOpts{Name: "statsd_refused_total", Help: "Lines that were not counted."}, []string{"reason"})
	return &counters{
		// A name is a label's value, where any text is safe, and never a metric's name.
		totals:  with.NewCounterVec(prometheus.CounterOpts{Name: "statsd_total", Help: "The sum of each counter."}, []string{"name"}),
		invalid: refused.WithLabelValues("invalid"), overLimit: refused.WithLabelValues("too_many_names"),
		byName: map[string]prometheus.Counter{},
	}
}

// newHandler gives each tile its own map, so a known name takes no lock.
func (c *counters) newHandler(int) tile.Handler {
	known := map[string]prometheus.Counter{}
	return func(b *tile.Batch) {
		packets := b.Packets()
		for i := range packets {
			for line := range bytes.Lines(packets[i].Payload()) {
				c.add(line, known)
			}
		}
	}
}

func (c *counters) add(line []byte, known map[string]prometheus.Counter) {
	if name, n, ok := parse(line); !ok {
		c.invalid.Inc()
	} else if counter := known[string(name)]; counter != nil {
		counter.Add(n)
	} else if counter = c.admit(name); counter != nil {
		known[string(name)] = counter // a copy, which outlives the packet
		counter.Add(n)
	} else {
		c.overLimit.Inc()
	}
}

func (c *counters) admit(name []byte) prometheus.Counter {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName[string(name)] == nil && len(c.byName) < maxNames {
		c.byName[string(name)] = c.totals.WithLabelValues(string(name))
	}
	return c.byName[string(name)]
}

// parse reads NAME:COUNT|c, where COUNT is a whole number.
func parse(line []byte) (name []byte, count float64, ok bool) {
	line, isCounter := bytes.CutSuffix(bytes.TrimSpace(line), []byte("|c"))
	name, digits, _ := bytes.Cut(line, []byte(":"))
	n, err := strconv.ParseUint(string(digits), 10, 53)
	return name, float64(n), isCounter && err == nil && len(name) > 0 && len(name) <= maxNameLength && utf8.Valid(name)
}
