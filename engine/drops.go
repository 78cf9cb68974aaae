package engine

import (
	"sync"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// readingTimeout is how long Stats waits for a device to tell its drops.
const readingTimeout = 100 * time.Millisecond

// A dropReading is what a device counts itself: above all, the packets that were
// lost before any tile saw them.
type dropReading struct {
	total   drop.Counts
	byTile  []drop.Counts // the part that is known to be each tile's; may be nil
	port    backend.PortCounts
	matched map[string]uint64 // by flow
}

// A dropMeter stands between Stats and a device's counters. Reading those takes
// system calls, and the device may be busy or stuck, so it has a goroutine do it.
type dropMeter struct {
	// read asks the device, and calls record.
	read func()

	mu       sync.Mutex
	last     dropReading
	inFlight *pendingReading
	finished bool
}

type pendingReading struct {
	done     chan struct{}
	deadline time.Time
}

// refresh starts a reading unless one is under way. It returns nil after finish.
func (m *dropMeter) refresh() *pendingReading {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.inFlight == nil && !m.finished {
		m.inFlight = &pendingReading{make(chan struct{}), time.Now().Add(readingTimeout)}
		go m.run()
	}
	return m.inFlight
}

func (m *dropMeter) run() {
	m.read()
	m.mu.Lock()
	defer m.mu.Unlock()
	close(m.inFlight.done)
	m.inFlight = nil
}

// wait returns when the reading is in, or is overdue.
func (p *pendingReading) wait() {
	if p == nil {
		return
	}
	select {
	case <-p.done:
	case <-time.After(time.Until(p.deadline)):
	}
}

func (m *dropMeter) record(r dropReading) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.last = r
}

func (m *dropMeter) latest() dropReading {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.last
}

// finish returns once no reading is under way, and none will start.
func (m *dropMeter) finish() {
	m.mu.Lock()
	m.finished = true
	pending := m.inFlight
	m.mu.Unlock()
	if pending != nil {
		<-pending.done
	}
}

// refreshDrops starts a reading of every device.
func (e *Engine) refreshDrops() (pending []*pendingReading) {
	for _, d := range e.devices {
		pending = append(pending, d.drops.refresh())
	}
	if e.sockets != nil {
		pending = append(pending, e.sockets.drops.refresh())
	}
	return pending
}

func (d *device) readDrops() {
	matched := d.readMatched() // first, so that no drop is older than it
	d.mu.Lock()
	defer d.mu.Unlock()
	reading := d.dropsSoFar()
	reading.matched = matched
	d.drops.record(reading)
}

// dropsSoFar adds the open bypass's drops to those of earlier ones. The caller holds mu.
func (d *device) dropsSoFar() dropReading {
	r := dropReading{total: d.earlierDrops.total, byTile: make([]drop.Counts, d.cfg.Tiles), port: d.earlierDrops.port}
	copy(r.byTile, d.earlierDrops.byTile)
	if d.bypass == nil {
		return r
	}
	d.bypass.Drops(&r.total)
	if counter, ok := d.bypass.Device.(backend.PortCounter); ok {
		if counts, ok := counter.PortCounts(); ok {
			d.bypass.portCounts = counts
		}
	}
	r.port.Discards += d.bypass.portCounts.Discards
	r.port.PauseSent += d.bypass.portCounts.PauseSent
	r.port.PauseReceived += d.bypass.portCounts.PauseReceived
	if counter, ok := d.bypass.Device.(backend.TileCounter); ok {
		for id := range r.byTile {
			counter.TileDrops(id, &r.byTile[id])
		}
	}
	return r
}
