package engine

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

// A group is the connections on one multicast address and port. They share a flow.
type group struct {
	listeners atomic.Pointer[[]*PacketConn] // replaced under the lock of groups

	// These are guarded by the lock of groups.
	flow *Flow
	busy chan struct{} // not nil while the flow opens or closes
}

// groups finds a group by its rule. Its lock is never held while a flow changes.
type groups struct {
	mu     sync.Mutex
	byRule map[flow.Rule]*group
}

// receive is the group's handler on every tile.
func (g *group) receive(b *tile.Batch) {
	var missed uint64
	for _, c := range *g.listeners.Load() {
		missed |= c.store(b)
	}
	refuse(b, missed)
}

// joinGroup gives c the flow of a multicast rule, and adds that if c is the first.
func (e *Engine) joinGroup(rule flow.Rule, c *PacketConn) error {
	e.groups.mu.Lock()
	defer e.groups.mu.Unlock()
	for {
		g := e.groups.byRule[rule]
		switch {
		case g != nil && g.busy != nil:
			if e.onTile() { // the change may be waiting for this tile
				return fmt.Errorf("%w by a listener that is opening or closing; try again: %w", ErrInUse, syscall.EADDRINUSE)
			}
			busy := g.busy
			e.groups.mu.Unlock()
			<-busy
			e.groups.mu.Lock()
		case g == nil || g.flow.closing.Load() || e.isStopping():
			return e.openGroup(rule, c)
		default:
			listeners := append(slices.Clone(*g.listeners.Load()), c)
			g.listeners.Store(&listeners)
			c.flow, c.group = g.flow, g
			return nil
		}
	}
}

func (e *Engine) isStopping() bool {
	select {
	case <-e.stopping:
		return true
	default:
		return false
	}
}

// openGroup is called with the lock of groups held.
func (e *Engine) openGroup(rule flow.Rule, c *PacketConn) (err error) {
	if e.groups.byRule == nil {
		e.groups.byRule = map[flow.Rule]*group{}
	}
	g := new(group)
	g.listeners.Store(&[]*PacketConn{c})
	e.groups.byRule[rule] = g
	e.groups.change(g, func() { c.flow, err = e.listen(rule, g.receive) })
	delete(e.groups.byRule, rule) // its port may have been 0
	if err != nil {
		return err
	}
	g.flow, c.group = c.flow, g
	e.groups.byRule[g.flow.Rule()] = g
	return nil
}

// change does slow work on a group's flow without the lock, while newcomers wait.
func (gs *groups) change(g *group, work func()) {
	g.busy = make(chan struct{})
	gs.mu.Unlock()
	work()
	gs.mu.Lock()
	close(g.busy)
	g.busy = nil
}

// leave takes c out of its group, and closes the flow if c is the last.
func (gs *groups) leave(c *PacketConn) (err error) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	g := c.group
	others := slices.DeleteFunc(slices.Clone(*g.listeners.Load()), func(l *PacketConn) bool { return l == c })
	if len(others) > 0 {
		g.listeners.Store(&others)
		return nil
	}
	gs.change(g, func() { err = c.flow.Close() })
	if rule := c.flow.Rule(); gs.byRule[rule] == g {
		delete(gs.byRule, rule)
	}
	return err
}
