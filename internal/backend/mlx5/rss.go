package mlx5

import (
	"errors"
	"strconv"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/rss"
)

const maxTableSize = 2048

// An rssTable is an indirection table, its RSS queue pairs and their rules. Verbs
// cannot change a table, so replacing a work queue takes a new one of each.
type rssTable struct {
	table uverbs.Handle
	qps   map[uint64]uverbs.Queue // by the fields that they hash
	rules map[rule]uverbs.Handle
	close undo.Stack
}

// TableSize returns the number of entries in the indirection table.
func (d *Device) TableSize() int { return min(d.verbs.MaxTable, maxTableSize) }

func (d *Device) openRSS() (err error) {
	d.objects.Push(func() error { return d.closeRSS(&d.rssTable) })
	if err = d.fillRSS(&d.rssTable); err != nil {
		return err
	}
	if d.verbs.GRE {
		if err := d.openRSSQPs(&d.rssTable, innerHash); err != nil {
			d.warn("GRE is spread by its outer addresses only: %v", err)
		}
	}
	d.info.Features["rss_table_size"] = strconv.Itoa(d.TableSize())
	seesInsideGRE := d.seesInsideGRE()
	d.feature("gre_offload", seesInsideGRE)
	d.info.Widen = func(f flow.Rule) []flow.Rule { return widen(f, seesInsideGRE) }
	return nil
}

// fillRSS makes the table and the outer queue pairs. One of those can hash
// only one family, at one depth.
func (d *Device) fillRSS(s *rssTable) error {
	s.qps = map[uint64]uverbs.Queue{}
	s.rules = map[rule]uverbs.Handle{}
	tiles, err := rss.NewTable(d.cfg.Tiles, d.TableSize())
	if err != nil {
		return err
	}
	wqs := make([]uverbs.Handle, len(tiles))
	for i, tile := range tiles {
		wqs[i] = d.tiles[tile].receiver.Handle
	}
	table, err := d.verbs.CreateTable(wqs)
	if err != nil {
		return err
	}
	s.table = table
	s.close.Push(func() error { return d.verbs.DestroyTable(table) })
	if err := d.openRSSQPs(s, uverbs.HashUDP); err != nil {
		return err
	}
	return d.openRSSQPs(s, 0)
}

// openRSSQPs makes the queue pairs of both families, or of neither.
func (d *Device) openRSSQPs(s *rssTable, fields uint64) error {
	v4, err := d.verbs.CreateRSS(d.pd, s.table, &d.cfg.Key, fields|uverbs.HashIPv4, d.cfg.Loopback)
	if err != nil {
		return err
	}
	v6, err := d.verbs.CreateRSS(d.pd, s.table, &d.cfg.Key, fields|uverbs.HashIPv6, d.cfg.Loopback)
	if err != nil {
		return errors.Join(err, d.verbs.DestroyQP(v4))
	}
	s.qps[fields|uverbs.HashIPv4] = v4
	s.qps[fields|uverbs.HashIPv6] = v6
	s.close.Push(func() error { return errors.Join(d.verbs.DestroyQP(v6), d.verbs.DestroyQP(v4)) })
	return nil
}

func (d *Device) seesInsideGRE() bool {
	_, ok := d.rssTable.qps[innerHash|uverbs.HashIPv4]
	return ok
}

// rebuildRSS moves the rules to the tiles' present work queues. Equal rules of
// equal priority would both get each packet, so stand-ins of the next priority
// bridge the gap. Multicast can have none, and goes to the kernel meanwhile. In
// the end the rules are where another process's equal ones collide with them.
func (d *Device) rebuildRSS() error {
	rules := map[rule]bool{}
	standIns := map[rule]bool{}
	for r := range d.rssTable.rules {
		rules[r] = true
		if !r.multicast {
			r.priority++
			standIns[r] = true
		}
	}
	var next rssTable
	err := d.fillRSS(&next)
	if err == nil && d.seesInsideGRE() {
		err = d.openRSSQPs(&next, innerHash)
	}
	if err == nil {
		err = d.setRules(&next, standIns)
	}
	if err != nil {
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
