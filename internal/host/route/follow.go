//go:build linux

package route

import (
	"fmt"
	"maps"
	"time"

	"github.com/millrace-io/millrace/internal/host"
)

const (
	tickInterval = 500 * time.Millisecond
	// The kernel announces no path MTU, redirect or sysctl, so sweeps also recur.
	sweepInterval = time.Second
	// The kernel announces some changes just before it makes them.
	settleTime = 10 * time.Millisecond
	missBatch  = 64
)

func (r *Router) hostChanged(c host.Change) {
	if c.Topics&(host.Links|host.Routes) != 0 {
		r.configStale.Store(true)
		r.wake()
	}
	if c.Topics&host.Neighbours != 0 {
		r.neighboursChanged(c.Neighbours)
	}
}

func (r *Router) wake() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

// rest reports false if the router closes first.
func (r *Router) rest(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-r.done:
		return false
	}
}

// tick makes tiles visit the table, which shows what is still in use.
func (r *Router) tick() {
	for r.rest(tickInterval) {
		r.tendNeighbours()
		r.ticks.Add(1)
		r.epoch.Add(1)
	}
}

// learn answers the tiles' misses, in at most a quarter of a core's time.
func (r *Router) learn() {
	for {
		select {
		case <-r.done:
			return
		case f := <-r.misses:
			start, added := time.Now(), r.add(f)
			for range min(len(r.misses), missBatch) {
				added = r.add(<-r.misses) || added
			}
			if added {
				r.epoch.Add(1)
			}
			r.rest(3 * time.Since(start))
		}
	}
}

func (r *Router) add(f flow) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, now := r.table.setOf(&f), r.ticks.Load()
	place := s.vacancy(now)
	if place == nil || s.find(&f) != nil {
		return false
	}
	e := r.ask(f)
	e.lastUsed.Store(now - busyTicks) // not busy until a tile comes back for it
	place.Store(e)
	return true
}

func (r *Router) ask(f flow) *entry {
	e := &entry{flow: f}
	if p, err := r.config.Load().findPath(r.conn, f); err == nil && !p.listened {
		e.path = &p
		if p.next != (host.Neighbour{}) {
			e.neighbour = r.neighbourAt(p.next)
		}
	}
	return e
}

// follow sweeps after changes, in at most half of a core's time, and otherwise
// in a twentieth.
func (r *Router) follow() {
	var took time.Duration
	for entries := 0; ; {
		select {
		case <-r.done:
			return
		case <-r.changed:
			if !r.rest(max(settleTime, took)) {
				return
			}
		case <-time.After(max(sweepInterval, 20*took)):
			if entries > 0 {
				r.configStale.Store(true)
			}
		}
		start := time.Now()
		entries = r.sweep()
		took = time.Since(start)
		r.reportFailure()
	}
}

// reportFailure reports the first of a run of failures. Each sweep is a retry.
func (r *Router) reportFailure() {
	r.mu.Lock()
	err := r.conn.failure
	r.conn.failure = nil
	r.mu.Unlock()
	if err != nil && !r.failing {
		r.report(fmt.Errorf("asking the kernel for routes: %w", err))
	}
	r.failing = err != nil
}

// sweep asks about every flow again, and returns how many there are.
func (r *Router) sweep() (entries int) {
	r.beginSweep()
	for i := 0; i < tableSets && !r.closed.Load(); i++ {
		entries += r.sweepSet(&r.table.sets[i])
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.neighbours, func(_ host.Neighbour, n *neighbour) bool { return n.sweep != r.sweeps })
	return entries
}

func (r *Router) beginSweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweeps++
	if r.configStale.Swap(false) {
		if err := r.reloadConfig(); err != nil {
			r.conn.failure = err
			r.configStale.Store(true) // for the next sweep
		}
	}
	if r.neighboursStale.Swap(false) {
		for _, n := range r.neighbours {
			r.readNeighbour(n)
		}
	}
}

func (r *Router) reloadConfig() error {
	old := r.config.Load()
	c, err := loadConfig(r.conn, r.monitor.Links(), old.physical.Name, old.named.Name)
	if err != nil {
		return err
	}
	r.config.Store(c)
	if c.portsMatter != old.portsMatter {
		r.epoch.Add(1)
	}
	return nil
}

func (r *Router) sweepSet(s *set) (entries int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range s {
		old := s[i].Load()
		if old == nil {
			continue
		}
		if r.ticks.Load()-old.lastUsed.Load() > idleTicks {
			s[i].Store(nil)
			continue
		}
		entries++
		if e := r.ask(old.flow); (e.path == nil) != (old.path == nil) || e.path != nil && *e.path != *old.path {
			e.lastUsed.Store(old.lastUsed.Load())
			s[i].Store(e)
			r.epoch.Add(1)
		}
	}
	return entries
}
