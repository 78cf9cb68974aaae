package mlx5

import (
	"fmt"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
)

// A placement holds the rules that name a tile. They share their priorities, so
// the card must be able to tell apart any two that name different tiles.
type placement struct {
	tiles int
	can   abilities
	// rules counts them, by the destination address that the card asks for, if any.
	rules map[netip.Addr]map[flow.Rule]int
}

func (p *placement) addressOf(f flow.Rule) netip.Addr {
	if f.Tunnel != flow.NoTunnel {
		return netip.Addr{}
	}
	return backend.Specific(f.Addr)
}

// add takes all of the rules or none.
func (p *placement) add(rules []flow.Rule) error {
	for i, f := range rules {
		if !f.HasTile {
			continue
		}
		if err := p.check(f); err != nil {
			p.remove(rules[:i])
			return err
		}
		address := p.addressOf(f)
		if p.rules[address] == nil {
			p.rules[address] = map[flow.Rule]int{}
		}
		p.rules[address][f]++
	}
	return nil
}

func (p *placement) remove(rules []flow.Rule) {
	for _, f := range rules {
		address := p.addressOf(f)
		counts := p.rules[address]
		if counts[f] > 1 {
			counts[f]--
			continue
		}
		delete(counts, f)
		if len(counts) == 0 {
			delete(p.rules, address)
		}
	}
}

func (p *placement) check(f flow.Rule) error {
	if f.Tile >= p.tiles {
		return fmt.Errorf("%v: there are %d tiles, counted from 0; name a lower one, or add tiles", f, p.tiles)
	}
	if address := p.addressOf(f); address.IsValid() {
		if err := p.checkAgainst(f, p.rules[address]); err != nil {
			return err
		}
		return p.checkAgainst(f, p.rules[netip.Addr{}])
	}
	for _, others := range p.rules {
		if err := p.checkAgainst(f, others); err != nil {
			return err
		}
	}
	return nil
}

func (p *placement) checkAgainst(f flow.Rule, others map[flow.Rule]int) error {
	for other := range others {
		moved := other
		moved.Tile = f.Tile
		// The same rule on another tile is a move, and the old one is about to go.
		if other.Tile != f.Tile && moved != f && p.confuses(f, other) {
			return fmt.Errorf("the card cannot keep the packets of %v apart from those of %v; give both the same tile=, or remove one first", f, other)
		}
	}
	return nil
}

func (p *placement) confuses(f, other flow.Rule) bool {
	for _, a := range p.can.widen(f) {
		for _, b := range p.can.widen(other) {
			// Widening forgets the tag, which the card does match.
			a.VLAN = f.VLAN
			b.VLAN = other.VLAN
			if a.Overlaps(b) {
				return true
			}
		}
	}
	return false
}
