package engine

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const (
	checkInterval = time.Second
	stallChecks   = 3
	// repairInterval keeps a queue that fails again at once from taking the CPU.
	repairInterval = 10 * time.Millisecond
	reopenInterval = 500 * time.Millisecond
)

// supervise does an engine's slow work until it stops. Repairs wait for tiles,
// so the watch for stalled ones runs beside them.
func (e *Engine) supervise() {
	defer close(e.supervised)
	var both sync.WaitGroup
	both.Go(e.watch)
	both.Go(e.mend)
	both.Wait()
}

// pause reports false if the engine began to stop first.
func (e *Engine) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-e.stopping:
		return false
	}
}

// watch counts missed checks rather than time, so that a process that was
// stopped as a whole does not find its tiles stalled.
func (e *Engine) watch() {
	beats, missed := make([]uint64, len(e.tiles)), make([]int, len(e.tiles))
	for e.pause(checkInterval) {
		e.mu.Lock()
		e.addDeviceDrops(new(drop.Counts)) // the devices' 32-bit counters must be read before they wrap
		for id, t := range e.tiles {
			now, resting := t.Pulse()
			if missed[id]++; resting || now != beats[id] || e.state != running {
				beats[id], missed[id] = now, 0
			}
			e.setStalled(id, missed[id] >= stallChecks)
		}
		e.mu.Unlock()
	}
}

func (e *Engine) setStalled(id int, stalled bool) {
	if stalled && !e.stalled[id] {
		e.events.report(backend.Event{Kind: backend.TileStalled, Tile: id, Err: stallError(id)})
	} else if !stalled && e.stalled[id] {
		e.events.report(backend.Event{Kind: backend.TileResumed, Tile: id})
	}
	e.stalled[id] = stalled
}

func stallError(id int) error {
	return fmt.Errorf("tile %d has stopped polling: a handler is blocking it, or it gets no CPU time", id)
}

// Health returns nil while every tile is making progress, or has yet to start.
// A lost device is no ill health: a restart would not bring it back, and the
// engine takes it up again by itself.
func (e *Engine) Health() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.state == closed {
		return ErrClosed
	}
	var errs []error
	for id, stalled := range e.stalled {
		if stalled {
			errs = append(errs, stallError(id))
		}
	}
	return errors.Join(errs...)
}

func (e *Engine) mend() {
	for e.pause(repairInterval) {
		select {
		case <-e.events.trouble:
		case <-e.stopping:
			return
		}
		if deviceLost, failedTiles := e.events.troubles(); deviceLost {
			e.withdrawBypass()
			for e.pause(reopenInterval) && !e.restoreBypass() {
				continue
			}
		} else {
			for _, id := range failedTiles {
				e.repair(id)
			}
		}
	}
}

// repair resets a tile's queues in place. If that fails, the whole device is reopened.
func (e *Engine) repair(id int) {
	t, err := e.tiles[id], errors.New("the device cannot reset it")
	begun := false
	<-t.Do(func() {
		if begun { // a handler ended the goroutine halfway through the repair
			err = errors.New("a handler cut it short")
			return
		}
		begun = true
		t.Drain()
		e.mu.Lock()
		defer e.mu.Unlock()
		drain := func() {
			e.mu.Unlock() // handlers may want it
			defer e.mu.Lock()
			t.Drain()
		}
		if device, ok := e.bypass.(backend.Repairer); ok {
			err = device.Repair(id, drain)
			if e.events.rearm(id); err == nil { // what failed meanwhile was not reported
				err = device.Repair(id, drain)
			}
		}
	})
	if err != nil {
		e.events.report(backend.Event{Kind: backend.DeviceLost, Tile: -1, Err: fmt.Errorf("repairing a queue of tile %d: %w", id, err)})
	} else {
		e.events.report(backend.Event{Kind: backend.QueueRecovered, Tile: id})
	}
}

// withdrawBypass leaves the flows with their kernel sockets. A lost device fails
// most commands, so their errors say nothing new.
func (e *Engine) withdrawBypass() {
	e.mu.Lock()
	if e.bypass == nil {
		e.mu.Unlock()
		return
	}
	_ = e.bypass.Steer(nil, e.scope)
	e.withdrawing = true
	e.mu.Unlock()
	awaitSettling()
	await(e.onEachTile(func(id int, t *loop.Tile) {
		t.Drain()
		t.DrainSends()
		e.connect(id, nil)()
	}))
	e.mu.Lock()
	defer e.mu.Unlock()
	_ = e.closeBypass()
}

func (e *Engine) restoreBypass() (restored bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	links, link, err := e.findInterface()
	if err != nil || !link.Up || e.state >= closing {
		return false
	}
	e.events.rearm(-1)
	if err = e.openBypass(e.info.Backend); err == nil {
		e.adopt(links, link)
		if err = errors.Join(e.holdPromiscuous(link), e.steerFlows()); err != nil {
			_ = e.closeBypass()
		}
	}
	if err != nil {
		e.cfg.Logger.Debug("the device is not back yet", "error", err.Error())
		return false
	}
	for id, t := range e.tiles {
		t.Do(e.connect(id, e.bypass))
	}
	e.events.report(backend.Event{Kind: backend.DeviceRestored, Tile: -1})
	return true
}
