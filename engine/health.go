package engine

import (
	"errors"
	"fmt"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
)

const (
	checkInterval = time.Second
	stallChecks   = 3
)

// watchTiles looks for stalled tiles, and waits for nothing. It counts missed
// checks rather than time, so that a process that was stopped as a whole does not
// find its tiles stalled.
func (e *Engine) watchTiles() {
	beats := make([]uint64, len(e.tiles))
	missed := make([]int, len(e.tiles))
	for e.pause(checkInterval) {
		e.refreshDrops() // the devices' 32-bit counters must be read before they wrap
		for id, t := range e.tiles {
			now, asleep := t.Heartbeat()
			missed[id]++
			if asleep || now != beats[id] || e.currentState() != running {
				beats[id], missed[id] = now, 0
			}
			e.setStalled(id, missed[id] >= stallChecks)
		}
	}
}

// setStalled counts the event first, so that whoever sees the state finds it counted.
func (e *Engine) setStalled(id int, stalled bool) {
	switch was := e.stalled[id].Load(); {
	case stalled && !was:
		e.events.report(backend.Event{Kind: backend.TileStalled, Tile: id, Err: stallError(id)})
	case was && !stalled:
		e.events.report(backend.Event{Kind: backend.TileResumed, Tile: id})
	}
	e.stalled[id].Store(stalled)
}

func stallError(id int) error {
	return fmt.Errorf("tile %d has stopped polling: a handler is blocking it, or it gets no CPU time", id)
}

// Health returns nil while every tile is making progress, or has yet to start. It
// never waits. A lost device does not fail the health check: a restart would not
// bring it back, and the engine reopens it by itself.
func (e *Engine) Health() error {
	if e.currentState() == closed {
		return ErrClosed
	}
	var errs []error
	for id := range e.stalled {
		if e.stalled[id].Load() {
			errs = append(errs, stallError(id))
		}
	}
	return errors.Join(errs...)
}
