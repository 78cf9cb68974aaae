package top

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

func scaled(values map[string]float64, factor float64) map[string]float64 {
	for key := range values {
		values[key] *= factor
	}
	return values
}

func (p period) tables() []table {
	tiles, flows := p.rates("rx_packets_total", "tile"), p.rates("flow_packets_total", "flow")
	ring, size := p.now.by("rx_ring_occupancy", "tile"), p.now.by("rx_ring_size", "tile")
	for id := range ring {
		ring[id] *= 100 / max(size[id], 1)
	}
	drops, lost := p.rates("rx_drops_total", "reason"), p.now.by("rx_drops_total", "reason")
	for prefix, name := range map[string]string{"send:": "tx_drops_total", "output:": "output_drops_total"} {
		rates := p.rates(name, "reason")
		for reason, n := range p.now.by(name, "reason") {
			drops[prefix+reason], lost[prefix+reason] = rates[reason], n
		}
	}
	maps.DeleteFunc(drops, func(reason string, _ float64) bool { return lost[reason] == 0 })
	outputDrops := p.rates("output_drops_total", "output")
	return []table{
		p.ports(),
		p.links(),
		newTable("TILE pkt/s bit/s drop/s busy% ring% gap_ms", tiles, tiles, scaled(p.rates("rx_bytes_total", "tile"), 8), p.rates("tile_drops_total", "tile"),
			scaled(p.rates("tile_busy_seconds_total", "tile"), 100), ring, scaled(p.now.by("tile_longest_poll_gap_seconds", "tile"), 1000)),
		newTable("FLOW pkt/s bit/s total", flows, flows, scaled(p.rates("flow_bytes_total", "flow"), 8), p.now.by("flow_packets_total", "flow")).
			with("card/s", p.rates("card_matched_packets_total", "flow")),
		newTable("OUTPUT pkt/s lost/s lost queued", outputDrops, p.rates("output_packets_total", "output"), outputDrops,
			p.now.by("output_drops_total", "output"), p.now.by("output_queued_packets", "output")).
			with("skip/s", p.rates("output_skipped_total", "output")).
			with("kernel/s", p.rates("output_kernel_packets_total", "output")).
			with("up", p.now.by("output_up", "output")),
		p.members(),
		newTable("DROPS pkt/s total", drops, drops, lost),
	}
}

// ports has a row for each interface, if there are several.
func (p period) ports() table {
	rates := p.rates("port_rx_packets_total", "interface")
	if len(rates) < 2 {
		return table{}
	}
	drops, sent := p.rates("port_rx_drops_total", "interface"), p.rates("port_tx_packets_total", "interface")
	for _, info := range p.now.metrics["backend_info"] {
		if label(info, "backend") == "socket" { // sockets are shared, and not counted by port
			name := label(info, "interface")
			rates[name], drops[name], sent[name] = unknown, unknown, unknown
		}
	}
	return newTable("PORT pkt/s drop/s sent/s", rates, rates, drops, sent)
}

// links has a row for each port that has itself discarded frames, or sent or received a pause.
func (p period) links() table {
	rates, discards := p.rates("port_discards_total", "interface"), p.now.by("port_discards_total", "interface")
	pauses := p.now.by("port_pause_frames_total", "interface")
	maps.DeleteFunc(rates, func(name string, _ float64) bool { return discards[name]+pauses[name] == 0 })
	pauseRates := func(direction string) map[string]float64 {
		return p.only("port_pause_frames_total", "direction", direction).rates("port_pause_frames_total", "interface")
	}
	return newTable("LINK disc/s discards txpaus/s rxpaus/s", rates, rates, discards, pauseRates("sent"), pauseRates("received"))
}

// members has a row for each member of a pool that fails its probe.
func (p period) members() table {
	up := map[string]float64{}
	for _, m := range p.now.metrics["output_up"] {
		if member := label(m, "destination"); member != "" && m.GetGauge().GetValue() == 0 {
			up[member+" of "+label(m, "output")] = 0
		}
	}
	return newTable("MEMBER up", nil, up)
}

// describePorts names each port's back end, and marks a port that is in trouble.
func (p period) describePorts() string {
	degraded, linkUp := p.now.by("port_degraded", "interface"), p.now.by("port_link_up", "interface")
	var ports []string
	for _, info := range p.now.metrics["backend_info"] {
		text, name := label(info, "backend"), label(info, "interface")
		if label(info, "simulated") == "true" {
			text += " (simulated card)"
		} else if name != "" {
			text += " on " + name
		}
		if degraded[name] > 0 {
			text += " LOST"
		} else if up, known := linkUp[name]; known && up == 0 && name != "" {
			text += " NO-LINK"
		}
		ports = append(ports, text)
	}
	return strings.Join(ports, ", ")
}

// state names the back ends, and then gives warnings.
func (p period) state() []string {
	words := []string{p.describePorts()}
	for _, w := range []struct {
		on   bool
		word string
	}{
		{p.restarted, "RESTARTED"},
		{p.now.total("degraded") > 0, "DEGRADED"},
		{p.now.total("tile_stalled") > 0, "STALLED"},
		{p.now.total("output_up") < float64(len(p.now.metrics["output_up"])), "COLLECTOR-DOWN"},
		{p.now.total("config_stale") > 0, "STALE-CONFIG"},
	} {
		if w.on {
			words = append(words, w.word)
		}
	}
	return words
}

// screen returns at most height lines, none wider than width.
func (p period) screen(address string, width, height int) []string {
	lines := []string{
		fmt.Sprintf("millrace %s  %s  %s", address, p.now.time.Format("15:04:05"), strings.Join(p.state(), " ")),
		fmt.Sprintf("received %s/s  dropped %s/s  output %s/s  lost %s/s  imbalance %.2f", short(p.rate("rx_packets_total")),
			short(p.rate("rx_drops_total")), short(p.rate("output_packets_total")), short(p.rate("output_drops_total")), p.imbalance()),
	}
	tables := slices.DeleteFunc(p.tables(), func(t table) bool { return len(t.rows) == 0 })
	for i, rows := range share(tables, height-len(lines)-2*len(tables)) {
		lines = append(append(lines, ""), tables[i].lines(min(width, 100), rows)...)
	}
	for i := range lines {
		lines[i] = strings.TrimRight(fit(lines[i], width), " ")
	}
	return lines[:min(len(lines), height)]
}

// plain returns a line for the whole and one for each row, as key=value pairs.
func (p period) plain() []string {
	stamp := p.now.time.UTC().Format(stampLayout)
	lines := []string{fmt.Sprintf("%s state=%q received/s=%.0f dropped/s=%.0f output/s=%.0f lost/s=%.0f imbalance=%.2f", stamp, strings.Join(p.state(), " "),
		p.rate("rx_packets_total"), p.rate("rx_drops_total"), p.rate("output_packets_total"), p.rate("output_drops_total"), p.imbalance())}
	for _, t := range p.tables() {
		for _, r := range t.rows {
			line := fmt.Sprintf("%s %s=%q", stamp, strings.ToLower(t.heads[0]), r.name)
			for i, figure := range r.figures {
				line += fmt.Sprintf(" %s=%s", t.heads[i+1], orDash(figure, strings.TrimSuffix(fmt.Sprintf("%.1f", figure), ".0")))
			}
			lines = append(lines, line)
		}
	}
	return lines
}
