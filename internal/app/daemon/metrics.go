package daemon

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	dto "github.com/prometheus/client_model/go"

	"github.com/millrace-io/millrace/metrics"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("millrace_"+name, help, labels, nil)
}

var (
	outputPackets = describe("output_packets_total", "Packets that the output sent or wrote.", "output")
	outputDrops   = describe("output_drops_total", "Packets given to the output and lost, by reason.", "output", "reason")
	outputQueued  = describe("output_queued_packets", "Packets waiting in the output's queue.", "output")
	outputSkipped = describe("output_skipped_total", "Packets that the output left out on purpose, by the option that asked for it.", "output", "reason")
	outputKernel  = describe("output_kernel_packets_total", "Packets that a bypass output gave to the kernel, as no ring could carry them.", "output")
	outputUp      = describe("output_up", "1 if the destination answers the output's probe.", "output", "destination")
	outputEvents  = prometheus.CounterOpts{Name: "millrace_output_events_total", Help: "Events of the outputs, by kind."}
	poolPackets   = describe("pool_packets_total", "One destination's part of millrace_output_packets_total.", "output", "destination")
	poolDrops     = describe("pool_drops_total", "One destination's part of millrace_output_drops_total.", "output", "destination", "reason")

	verifyPackets   = describe("verify_packets_total", "Packets that the verify output checked, by verdict.", "verdict")
	verifyReordered = describe("verify_reordered_total", "Unique packets that came after a newer one of their stream.")
	verifyLost      = describe("verify_lost_packets", "Sequence numbers that have been skipped, and have not come since.")
	verifyStreams   = describe("verify_streams", "Streams of millrace gen that the verify output follows.")

	configReloads = describe("config_reloads_total", "Reloads, by result: applied or failed.", "result")
	configStale   = describe("config_stale", "1 if the last reload failed, or found keys that need a restart.")
)

func (d *Daemon) gatherer() prometheus.Gatherer {
	registry := prometheus.NewRegistry()
	d.mu.RLock() // registering collects once, to learn the names
	defer d.mu.RUnlock()
	registry.MustRegister(metrics.NewCollector(d.Engine), prometheus.CollectorFunc(d.collect), d.outputs.events,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		// Held throughout, or a flow that is removed meanwhile would be counted twice.
		d.mu.RLock()
		defer d.mu.RUnlock()
		families, err := registry.Gather()
		for _, family := range families {
			switch family.GetName() {
			case "millrace_flow_packets_total":
				d.addRemoved(family, func(f FlowSummary) uint64 { return f.Delivered })
			case "millrace_flow_bytes_total":
				d.addRemoved(family, func(f FlowSummary) uint64 { return f.Bytes })
			}
		}
		return families, err
	})
}

// addRemoved adds to each flow's series the count of removed flows of that name.
func (d *Daemon) addRemoved(family *dto.MetricFamily, count func(FlowSummary) uint64) {
	for _, series := range family.Metric {
		name := series.Label[0].GetValue()
		*series.Counter.Value += float64(count(d.removed[name]))
	}
}

// collect runs with d.mu held.
func (d *Daemon) collect(ch chan<- prometheus.Metric) {
	put := func(desc *prometheus.Desc, kind prometheus.ValueType, n uint64, labels ...string) {
		for i := range labels {
			labels[i] = strings.ToValidUTF8(labels[i], "\uFFFD") // a file's name need not be UTF-8
		}
		ch <- prometheus.MustNewConstMetric(desc, kind, float64(n), labels...)
	}
	const counter, gauge = prometheus.CounterValue, prometheus.GaugeValue
	for name, stats := range d.outputs.stats(false) {
		put(outputPackets, counter, stats.Sent, name)
		put(outputQueued, gauge, stats.Queued, name)
		for reason, n := range stats.Drops {
			put(outputDrops, counter, n, name, reason)
		}
		for reason, n := range stats.Skipped {
			put(outputSkipped, counter, n, name, reason)
		}
		if stats.ByKernel != nil {
			put(outputKernel, counter, *stats.ByKernel, name)
		}
		if stats.Up != nil {
			put(outputUp, gauge, oneIf(*stats.Up), name, "")
		}
		if c := stats.Sequence; c != nil {
			put(verifyStreams, gauge, c.Streams)
			put(verifyLost, gauge, c.Lost)
			put(verifyReordered, counter, c.Reordered)
			for verdict, n := range c.Verdicts() {
				put(verifyPackets, counter, n, verdict)
			}
		}
		for destination, part := range stats.Parts {
			put(poolPackets, counter, part.Sent, name, destination)
			if part.Up != nil {
				put(outputUp, gauge, oneIf(*part.Up), name, destination)
			}
			for reason, n := range part.Drops {
				put(poolDrops, counter, n, name, destination, reason)
			}
		}
	}
	reloads := d.reloads
	put(configReloads, counter, reloads.applied, "applied")
	put(configReloads, counter, reloads.failed, "failed")
	put(configStale, gauge, oneIf(reloads.stale))
}

func oneIf(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}
