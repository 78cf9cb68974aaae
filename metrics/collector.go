// Package metrics presents an engine's statistics to Prometheus.
package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/millrace-io/millrace/engine"
)

var descs []*prometheus.Desc

func describe(name, help string, labels ...string) *prometheus.Desc {
	d := prometheus.NewDesc("millrace_"+name, help, labels, nil)
	descs = append(descs, d)
	return d
}

var (
	backendInfo  = describe("backend_info", "The back end of each interface, and why not a faster one. Always 1.", "backend", "interface", "reason", "simulated")
	socketBuffer = describe("socket_receive_buffer_bytes", "The receive buffer that the kernel granted each socket.")
	degraded     = describe("degraded", "1 while any port's device is lost and flows run on kernel sockets.")
	events       = describe("events_total", "Events, by kind.", "kind")

	rxPackets   = describe("rx_packets_total", "Packets that the tile took from its queues.", "tile")
	rxByKernel  = describe("rx_kernel_packets_total", "Packets that came through a kernel socket rather than a receive ring.")
	rxDelivered = describe("rx_delivered_total", "Packets that the tile's handlers got.", "tile")
	rxBytes     = describe("rx_bytes_total", "Payload bytes that the tile's handlers got.", "tile")
	rxDrops     = describe("rx_drops_total", "Packets steered to the engine and not delivered, by reason.", "reason")
	tileDrops   = describe("tile_drops_total", "The part of millrace_rx_drops_total that is known to be one tile's.", "tile")
	txPackets   = describe("tx_packets_total", "Packets sent.", "tile")
	txByKernel  = describe("tx_kernel_packets_total", "Packets handed to a kernel socket rather than a send ring.")
	txDrops     = describe("tx_drops_total", "Packets given to send and not sent, by reason.", "reason")

	portRx       = describe("port_rx_packets_total", "Packets that the tiles took from the interface's receive rings.", "interface")
	portTx       = describe("port_tx_packets_total", "Packets that the interface's send rings sent.", "interface")
	portDrops    = describe("port_rx_drops_total", "The part of millrace_rx_drops_total that the interface's device lost.", "interface", "reason")
	portDiscards = describe("port_discards_total", "Frames of any traffic that the port itself lost, before it looked at any rule.", "interface")
	portPauses   = describe("port_pause_frames_total", "Pause frames that the port sent or received.", "interface", "direction")
	portDegraded = describe("port_degraded", "1 while the interface's device is lost.", "interface")
	portLinkUp   = describe("port_link_up", "1 while the interface has a link.", "interface")

	flowPackets = describe("flow_packets_total", "Packets that the flow's handlers got.", "flow")
	flowDrops   = describe("flow_drops_total", "The part of millrace_rx_drops_total that is known to be the flow's.", "flow")
	flowMatched = describe("card_matched_packets_total", "Packets that the card took for the flow's rules, whether or not a ring had room.", "flow")
	flowBytes   = describe("flow_bytes_total", "Payload bytes that the flow's handlers got.", "flow")

	ringWaiting  = describe("rx_ring_occupancy", "Packets waiting in the tile's receive rings.", "tile")
	ringSize     = describe("rx_ring_size", "Packets that the tile's receive rings can hold.", "tile")
	batchSize    = describe("rx_batch_size", "Packets taken by each poll that found any.", "tile")
	busy         = describe("tile_busy_seconds_total", "Time spent on polls that found packets, handlers included.", "tile")
	longestGap   = describe("tile_longest_poll_gap_seconds", "Longest time between two polls, sleep apart, in the last 30 to 60 seconds.", "tile")
	stalled      = describe("tile_stalled", "1 while the tile has not polled for three seconds.", "tile")
	kept         = describe("tile_kept_packets", "Packets that have been kept and not yet released.", "tile")
	keepsRefused = describe("tile_keeps_refused_total", "Attempts to keep a packet that found no spare frame.", "tile")
)

type collector struct{ engine *engine.Engine }

// NewCollector returns a collector of e's statistics, read at each scrape. To
// register those of several engines, give each a label with
// [prometheus.WrapRegistererWith].
func NewCollector(e *engine.Engine) prometheus.Collector { return collector{e} }

func (collector) Describe(ch chan<- *prometheus.Desc) {
	for _, d := range descs {
		ch <- d
	}
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	out, info, stats := output(ch), c.engine.Info(), c.engine.Stats()
	if len(info.Ports) == 0 {
		info.Ports = []engine.PortInfo{{Backend: info.Backend, Reason: info.Reason}}
	}
	for _, p := range info.Ports {
		out.gauge(backendInfo, 1, string(p.Backend), p.Interface, p.Reason, strconv.FormatBool(info.Simulated))
	}
	for _, p := range stats.Ports {
		out.port(p)
	}
	out.gauge(socketBuffer, float64(info.ReceiveBuffer))
	out.gauge(degraded, oneIf(stats.Degraded))
	out.counter(rxByKernel, float64(stats.ReceivedByKernel))
	out.counter(txByKernel, float64(stats.SentByKernel))
	for kind, n := range stats.Events {
		out.counter(events, float64(n), string(kind))
	}
	for reason, n := range stats.Drops {
		out.counter(rxDrops, float64(n), reason)
	}
	for reason, n := range stats.SendDrops {
		out.counter(txDrops, float64(n), reason)
	}
	for _, f := range stats.Flows {
		out.counter(flowPackets, float64(f.Delivered), f.Name)
		out.counter(flowBytes, float64(f.Bytes), f.Name)
		out.counter(flowDrops, sum(stats.FlowDrops[f.Name]), f.Name)
	}
	for name, n := range stats.Matched {
		out.counter(flowMatched, float64(n), name)
	}
	for id := range stats.Tiles {
		out.tile(strconv.Itoa(id), &stats.Tiles[id])
	}
}

type output chan<- prometheus.Metric

func (o output) port(p engine.PortStats) {
	o.counter(portRx, float64(p.Received), p.Interface)
	o.counter(portTx, float64(p.Sent), p.Interface)
	o.counter(portDiscards, float64(p.Discards), p.Interface)
	o.counter(portPauses, float64(p.PauseSent), p.Interface, "sent")
	o.counter(portPauses, float64(p.PauseReceived), p.Interface, "received")
	o.gauge(portDegraded, oneIf(p.State == engine.PortWithdrawing || p.State == engine.PortLost), p.Interface)
	o.gauge(portLinkUp, oneIf(p.LinkUp), p.Interface)
	for reason, n := range p.Drops {
		o.counter(portDrops, float64(n), p.Interface, reason)
	}
}

func (o output) tile(id string, t *engine.TileStats) {
	var polls uint64
	o.counter(rxPackets, float64(t.Received), id)
	o.counter(rxDelivered, float64(t.Delivered), id)
	o.counter(rxBytes, float64(t.Bytes), id)
	o.counter(tileDrops, sum(t.Drops), id)
	o.counter(txPackets, float64(t.Sent), id)
	o.counter(busy, t.Busy.Seconds(), id)
	o.counter(keepsRefused, float64(t.KeepsRefused), id)
	o.gauge(kept, float64(t.Kept), id)
	o.gauge(ringWaiting, float64(t.Waiting), id)
	o.gauge(ringSize, float64(t.RingSize), id)
	o.gauge(longestGap, t.LongestPollGap.Seconds(), id)
	o.gauge(stalled, oneIf(t.Stalled), id)
	buckets := map[float64]uint64{}
	for i, n := range t.Batches {
		polls += n
		buckets[float64(int(1)<<i)] = polls
	}
	o <- prometheus.MustNewConstHistogram(batchSize, polls, float64(t.Received), buckets, id)
}

func (o output) counter(d *prometheus.Desc, value float64, labels ...string) {
	o.put(d, prometheus.CounterValue, value, labels)
}

func (o output) gauge(d *prometheus.Desc, value float64, labels ...string) {
	o.put(d, prometheus.GaugeValue, value, labels)
}

// put mends labels first: an interface's name need not be UTF-8.
func (o output) put(d *prometheus.Desc, kind prometheus.ValueType, value float64, labels []string) {
	for i := range labels {
		labels[i] = strings.ToValidUTF8(labels[i], "\uFFFD")
	}
	o <- prometheus.MustNewConstMetric(d, kind, value, labels...)
}

func sum(byReason map[string]uint64) float64 {
	var total uint64
	for _, n := range byReason {
		total += n
	}
	return float64(total)
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
