package engine

import (
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// Stats are an engine's counts since it opened. They obey the law of counts:
//
//	Received = Delivered + the drops in the engine
//	offered  = Received + the drops before it + what waits in the queues
//
// The drops before the engine are "out_of_buffer", "xdp_ring" and "socket_buffer".
type Stats struct {
	// Received counts the packets that tiles took from their queues.
	Received uint64
	// ReceivedByKernel counts those of them that came through a kernel socket.
	ReceivedByKernel uint64
	// Delivered counts those that a handler got, and Bytes their payloads.
	Delivered, Bytes uint64
	// Drops has a count for every reason. Later releases may add reasons.
	Drops map[string]uint64

	// Sent counts the packets that the device or the kernel has sent.
	Sent uint64
	// SentByKernel counts those handed to a kernel socket rather than a send ring.
	SentByKernel uint64
	// SendDrops counts, by reason, the packets given to send that were not sent,
	// whether or not the caller got an error.
	SendDrops map[string]uint64

	// Events has a count for every kind of event.
	Events map[EventKind]uint64
	// Degraded is set between DeviceLost and DeviceRestored.
	Degraded bool

	Tiles []TileStats
	// Flows has the open flows, oldest first.
	Flows []FlowStats
}

// TileStats are one tile's share of Stats, and the signs of its load.
type TileStats struct {
	Received, Delivered, Bytes, Sent uint64
	// Drops holds the drops in this tile, and those of its ring if the device
	// counts them apart.
	Drops map[string]uint64
	// KeepsRefused counts the calls of Keep that found no spare frame.
	KeepsRefused uint64

	// Waiting is how many of the RingSize places in its rings hold a packet. On
	// sockets both are estimates.
	Waiting, RingSize int
	// Batches[i] counts the polls that took up to 1<<i packets, and more than
	// half that.
	Batches []uint64
	// Busy is the time spent on polls that found packets, handlers included.
	Busy time.Duration
	// LongestPollGap is the longest time between two polls, sleep apart, in the
	// last 30 to 60 seconds. The ring must hold that much traffic.
	LongestPollGap time.Duration
	// Stalled is set between TileStalled and TileResumed.
	Stalled bool
}

// FlowStats are one flow's share of Stats.
type FlowStats struct {
	Name             string
	Delivered, Bytes uint64
}

// Stats returns the counts. Those of a busy tile are up to a millisecond old;
// after Close they are final. It asks the device, which can take milliseconds,
// so handlers should not call it.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := Stats{Events: e.events.snapshot(), Degraded: e.state < closing && e.info.Backend != Socket && (e.bypass == nil || e.withdrawing)}
	drops := e.closedDrops
	e.addDeviceDrops(&drops)
	var sends send.Counts
	sinks, flows := make([]*loop.Sink, len(e.flows)), make([]loop.FlowCounters, len(e.flows))
	for id, t := range e.tiles {
		for i, f := range e.flows {
			sinks[i] = f.sinks[id]
		}
		c, gap := t.Snapshot(sinks, flows)
		drops.Add(&c.Drops)
		c.Drops.Add(&e.closedTileDrops[id])
		addTileDrops(e.bypass, id, &c.Drops)
		refused := e.senders[id].Inbox.Refused()
		sends.Add(&refused)
		sends.Add(&c.Send)
		s.Received, s.Delivered, s.Bytes = s.Received+c.Received, s.Delivered+c.Delivered.Packets, s.Bytes+c.Delivered.Bytes
		s.ReceivedByKernel += c.ByKernel
		s.Tiles = append(s.Tiles, TileStats{
			Received: c.Received, Delivered: c.Delivered.Packets, Bytes: c.Delivered.Bytes, Sent: c.Send.Sent, Drops: c.Drops.Named(),
			KeepsRefused: c.KeepsRefused, Waiting: c.Waiting, RingSize: c.RingSize, Batches: c.Bursts[:],
			Busy: c.Busy, LongestPollGap: gap, Stalled: e.stalled[id],
		})
	}
	for i, f := range e.flows {
		s.Flows = append(s.Flows, FlowStats{f.name, flows[i].Packets, flows[i].Bytes})
	}
	s.Drops, s.Sent, s.SentByKernel, s.SendDrops = drops.Named(), sends.Sent, sends.ByKernel, sends.NamedDrops()
	return s
}

func (e *Engine) addDeviceDrops(total *drop.Counts) {
	if e.bypass != nil {
		e.bypass.Drops(total)
	}
	if e.kernel != nil {
		e.kernel.Drops(total)
	}
}

func addTileDrops(d backend.Device, tile int, total *drop.Counts) {
	if counter, ok := d.(backend.TileCounter); ok {
		counter.TileDrops(tile, total)
	}
}

func (v *events) snapshot() map[EventKind]uint64 {
	v.mu.Lock()
	defer v.mu.Unlock()
	counts := make(map[EventKind]uint64, len(eventLevels))
	for kind := range eventLevels {
		counts[kind] = v.counts[kind]
	}
	return counts
}
