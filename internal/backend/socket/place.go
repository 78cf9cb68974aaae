package socket

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/millrace-io/millrace/flow"
)

// A rule's tile= decides which tile reads its sockets. A socket that moves to
// another tile keeps its packets.

// placedRules returns the bound rules with tile= whose packets e can get.
func (e *endpoint) placedRules() []flow.Rule {
	rules := slices.Collect(maps.Keys(e.placed))
	if w := e.shadowed(); w != nil {
		rules = slices.AppendSeq(rules, maps.Keys(w.placed))
	}
	return rules
}

// withShadows returns e and, if it is a wildcard, the endpoints in front of it.
func (e *endpoint) withShadows() []*endpoint {
	if e.specific() {
		return []*endpoint{e}
	}
	return slices.AppendSeq([]*endpoint{e}, maps.Values(e.siblings.specific))
}

// checkTiles refuses new rules, already counted, that ask for two tiles for one
// socket. It allows an older rule that a new one replaces with another tile.
func (d *Device) checkTiles(rules []flow.Rule, changed []*endpoint) error {
	newTile := map[flow.Rule]int{}
	for _, r := range rules {
		if r.HasTile && r.Tile >= d.cfg.Tiles {
			return fmt.Errorf("%v: the tiles are numbered from 0 to %d", r, d.cfg.Tiles-1)
		}
		if r.HasTile {
			newTile[withoutTile(r)] = r.Tile
		}
	}
	if len(newTile) == 0 {
		return nil
	}
	replaced := func(r flow.Rule) bool {
		tile, found := newTile[withoutTile(r)]
		return found && tile != r.Tile
	}
	for _, c := range changed {
		for _, e := range c.withShadows() {
			placed := slices.DeleteFunc(e.placedRules(), replaced)
			if i := otherTile(placed); i >= 0 {
				return fmt.Errorf("%v and %v share the socket for %v, which one tile reads; give them one tile=, or different ports or groups", placed[0], placed[i], e.binding)
			}
		}
	}
	return nil
}

func withoutTile(r flow.Rule) flow.Rule {
	r.Tile, r.HasTile = 0, false
	return r
}

// otherTile returns the index of a rule whose tile is not the first one's, or -1.
func otherTile(rules []flow.Rule) int {
	return slices.IndexFunc(rules, func(r flow.Rule) bool { return r.Tile != rules[0].Tile })
}

// queueFor returns the queue that must read s. While a rule moves between tiles
// there is none: its packets wait, so that neither flow runs on the other's tile.
func (d *Device) queueFor(s *socket) *queue {
	switch placed := s.placedRules(); {
	case len(placed) == 0:
		return s.home
	case otherTile(placed) >= 0:
		return nil
	default:
		return d.queues[placed[0].Tile]
	}
}

// place gives the sockets of e, and those in front of it, to the tiles that must read them.
func (d *Device) place(e *endpoint) (err error) {
	if len(e.placed) == 0 && !e.wasPlaced {
		return nil
	}
	e.wasPlaced = len(e.placed) > 0
	for _, each := range e.withShadows() {
		for _, s := range each.sockets {
			err = errors.Join(err, s.moveTo(d.queueFor(s)))
		}
	}
	return err
}

// moveTo takes nil for no queue.
func (s *socket) moveTo(q *queue) error {
	if s.queue == q {
		return nil
	}
	if s.queue != nil {
		s.queue.forget(s)
		s.queue = nil
	}
	if q == nil {
		return nil
	}
	if err := q.watch(s); err != nil {
		return err
	}
	s.queue = q
	q.Woken()
	return nil
}
