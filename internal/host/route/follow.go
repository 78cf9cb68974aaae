package route

import (
	"maps"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const watchedGroups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
	unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_RULE |
	unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_IPV6_RULE-1) | 1<<(unix.RTNLGRP_NEXTHOP-1)

const (
	tickInterval = 500 * time.Millisecond
	// The kernel announces no path MTU, redirect or sysctl, so sweeps also recur.
	sweepInterval = time.Second
	// The kernel announces some changes just before it makes them.
	settleTime = 10 * time.Millisecond
	missBatch  = 64
)

// notified takes nil where notifications were lost.
func (r *Router) notified(messages []netlink.Message) {
	if len(messages) == 0 {
		r.configStale.Store(true)
		r.neighboursStale.Store(true)
		r.wake()
	}
	for _, m := range messages {
		switch m.Header.Type {
		case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH, unix.RTM_GETNEIGH:
			r.neighbourChanged(m.Data)
		case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
			r.wake()
		default:
			r.configStale.Store(true)
			r.wake()
		}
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
	if p, err := r.config.Load().findPath(r.conn, f); err == nil {
		if e.path = &p; p.next != (nextHop{}) {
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
	}
}

// sweep asks about every flow again, and returns how many there are.
func (r *Router) sweep() (entries int) {
	r.beginSweep()
	for i := 0; i < tableSets && !r.closed.Load(); i++ {
		entries += r.sweepSet(&r.table.sets[i])
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.neighbours, func(_ nextHop, n *neighbour) bool { return n.sweep != r.sweeps })
	return entries
}

func (r *Router) beginSweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweeps++
	if r.configStale.Swap(false) && r.reloadConfig() != nil {
		r.configStale.Store(true) // for the next sweep
	}
	if r.neighboursStale.Swap(false) {
		for _, n := range r.neighbours {
			r.readNeighbour(n)
		}
	}
}

func (r *Router) reloadConfig() error {
	old := r.config.Load()
	c, err := loadConfig(r.conn, old.physical.name, old.named.name)
	if err != nil {
		return err
	}
	if r.config.Store(c); c.portsMatter != old.portsMatter {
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
