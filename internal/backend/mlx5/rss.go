package mlx5

import (
	"errors"
	"strconv"

	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/rss"
)

const (
	maxTableSize = 2048
	innerHash    = uverbs.HashInner | uverbs.HashUDP
	everyTile    = -1
	noTile       = -2 // the kernel
)

// A destination names an RSS queue pair. One of those can hash only one family,
// at one depth.
type destination struct {
	hash uint64
	tile int // or everyTile, or noTile
}

func familyHash(v6 bool) uint64 {
	if v6 {
		return uverbs.HashIPv6
	}
	return uverbs.HashIPv4
}

// An rssTable is the indirection tables, their RSS queue pairs and their rules.
// Verbs cannot change a table, so replacing a work queue takes a new one of each.
type rssTable struct {
	tables map[int]uverbs.Handle // by tile, or everyTile
	qps    map[destination]uverbs.Queue
	rules  map[rule]uverbs.Handle
	close  undo.Stack
}

func newRSSTable() rssTable {
	return rssTable{tables: map[int]uverbs.Handle{}, qps: map[destination]uverbs.Queue{}, rules: map[rule]uverbs.Handle{}}
}

// TableSize returns the number of entries in the indirection table.
func (d *Device) TableSize() int { return min(d.verbs.MaxTable, maxTableSize) }

// openRSS makes the queue pairs that lead to every tile, so that a refusal shows at once.
func (d *Device) openRSS() error {
	d.matchers = d.verbs.NewMatchers()
	d.objects.Push(d.matchers.Close)
	d.objects.Push(d.matches.close)
	d.rssTable = newRSSTable()
	d.objects.Push(func() error { return d.closeRSS(&d.rssTable) })
	for _, fields := range []uint64{uverbs.HashUDP, 0} {
		if err := d.openBothFamilies(fields); err != nil {
			return err
		}
	}
	if d.verbs.GRE || d.verbs.VXLAN || d.verbs.Geneve {
		if err := d.openBothFamilies(innerHash); err != nil {
			d.warn("tunnels are spread by their outer addresses only: %v", err)
		}
	}
	d.info.Features["rss_table_size"] = strconv.Itoa(d.TableSize())
	return nil
}

// openBothFamilies makes the IPv4 queue pair last, so that it stands for both.
func (d *Device) openBothFamilies(fields uint64) error {
	for _, family := range []uint64{uverbs.HashIPv6, uverbs.HashIPv4} {
		if _, err := d.queuePair(&d.rssTable, destination{fields | family, everyTile}); err != nil {
			return err
		}
	}
	return nil
}

// queuePair finds or makes one.
func (d *Device) queuePair(s *rssTable, to destination) (uverbs.Queue, error) {
	if qp, ok := s.qps[to]; ok {
		return qp, nil
	}
	table, err := d.indirectionTable(s, to.tile)
	if err != nil {
		return uverbs.Queue{}, err
	}
	qp, err := d.verbs.CreateRSS(d.pd, table, &d.cfg.Key, to.hash, d.cfg.Loopback)
	if err != nil {
		return uverbs.Queue{}, err
	}
	s.qps[to] = qp
	s.close.Push(func() error { return d.verbs.DestroyQP(qp) })
	return qp, nil
}

// indirectionTable finds or makes one.
func (d *Device) indirectionTable(s *rssTable, tile int) (uverbs.Handle, error) {
	if table, ok := s.tables[tile]; ok {
		return table, nil
	}
	wqs, err := d.tableEntries(tile)
	if err != nil {
		return 0, err
	}
	table, err := d.verbs.CreateTable(wqs)
	if err != nil {
		return 0, err
	}
	s.tables[tile] = table
	s.close.Push(func() error { return d.verbs.DestroyTable(table) })
	return table, nil
}

func (d *Device) tableEntries(tile int) ([]uverbs.Handle, error) {
	if tile != everyTile { // one queue keeps all of a placed rule's packets in order
		return []uverbs.Handle{d.tiles[tile].receiver.Handle}, nil
	}
	tiles, err := rss.NewTable(d.cfg.Tiles, d.TableSize())
	wqs := make([]uverbs.Handle, len(tiles))
	turns := make([]int, d.cfg.Tiles)
	for i, tile := range tiles {
		queues := d.queuesOf(tile)
		wqs[i] = queues[turns[tile]%len(queues)].receiver.Handle
		turns[tile]++
	}
	return wqs, err
}

// rebuildRSS moves the rules to the tiles' present work queues. Equal rules of
// equal priority would both get each packet, so stand-ins bridge the gap. In the
// end the rules are where another process's equal ones collide with them.
func (d *Device) rebuildRSS() error {
	for of := range d.standIns {
		if err := d.destroyStandIn(of); err != nil {
			return err
		}
	}
	rules := map[rule]bool{}
	standIns := map[rule]bool{}
	for r := range d.rssTable.rules {
		rules[r] = true
		standIns[r.standIn()] = true
	}
	next := newRSSTable()
	if err := d.setRules(&next, standIns); err != nil {
		return errors.Join(err, d.closeRSS(&next))
	}
	old := d.rssTable
	d.rssTable = next
	if err := d.closeRSS(&old); err != nil {
		return err
	}
	return d.setRules(&d.rssTable, rules)
}

func (d *Device) closeRSS(s *rssTable) error {
	err := d.setRules(s, nil)
	clear(s.rules) // any that are left go with the context
	return errors.Join(err, s.close.Run())
}
