package mlx5

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const outOfBuffer = "out_of_buffer"

// A dropCounter widens one of the card's 32-bit counters, from its value at the
// start. It must be read at least once a wrap: 29 s at 148.8 Mpps.
type dropCounter struct {
	read    func() (uint32, error)
	last    uint32
	total   uint64
	failure error // of the latest read
}

func newDropCounter(read func() (uint32, error)) (*dropCounter, error) {
	start, err := read()
	if err != nil {
		return nil, err
	}
	return &dropCounter{read: read, last: start}, nil
}

// update keeps the old total if the read fails; the next one makes up for it.
func (c *dropCounter) update() uint64 {
	now, err := c.read()
	c.failure = err
	if err == nil {
		c.total += uint64(now - c.last)
		c.last = now
	}
	return c.total
}

// A portCounter reads the port's default set, at which mlx5_ib_modify_wq points
// every work queue; a set bound to a queue pair would stay at 0. All verbs users
// of the port share it, so it counts only while one of our queues is on it.
type portCounter struct {
	*dropCounter // nil if it cannot be read
	source       string
	err          error
	queues       int
	ours         uint64
}

func (c *portCounter) update() uint64 {
	if c.dropCounter != nil {
		before := c.total
		c.dropCounter.update()
		if c.queues > 0 {
			c.ours += c.total - before
		}
	}
	return c.ours
}

func (c *portCounter) addQueues(n int) {
	c.update()
	c.queues += n
}

func (d *Device) openPortCounter() error {
	c := &d.port
	c.source = "port"
	c.dropCounter, c.err = d.netlinkCounter()
	if c.err != nil {
		var err error
		c.source = "port-sysfs"
		c.dropCounter, err = newDropCounter(func() (uint32, error) { return readSysfsCounter(d.kernel, d.card) })
		c.err = errors.Join(c.err, err)
	}
	return nil
}

func (d *Device) describeCounters() {
	switch c := &d.port; {
	case c.queues == 0:
		d.info.Features["drop_counter"] = "tile"
	case c.dropCounter != nil:
		d.info.Features["drop_counter"] = c.source
	default:
		d.info.Features["drop_counter"] = "none"
		d.warn("packets that find a ring full are not counted: %v", c.err)
	}
}

// A tileCounter is a counter set of one tile's own.
type tileCounter struct {
	*dropCounter
	set      uverbs.CounterSet
	attached bool
}

const sharedCounterWarning = "drops are read from the port's counter, which includes other programs' and names no tile: %v"

// openCounter leaves the tile on the port's set after any error.
func (t *tileQueues) openCounter() error {
	t.port.addQueues(1)
	if !t.verbs.DEVX {
		return nil
	}
	set, err := t.verbs.AllocCounters()
	if err != nil {
		t.warn(sharedCounterWarning, err)
		return nil
	}
	t.objects.Push(func() error { return t.verbs.FreeCounters(set) })
	c, err := newDropCounter(func() (uint32, error) { return t.verbs.OutOfBuffer(set) })
	if err != nil {
		t.warn(sharedCounterWarning, err)
		return nil
	}
	t.counter = &tileCounter{dropCounter: c, set: set}
	return nil
}

// startWQ takes the work queue from reset to ready, which puts it on the port's
// set, and then moves it to its own. It is on one set at a time, so no drop is
// counted twice.
func (t *tileQueues) startWQ() error {
	c := t.counter
	if c != nil && c.attached {
		c.attached = false
		t.port.addQueues(1)
	}
	if err := t.verbs.ModifyWQ(t.receiver.Queue, uverbs.WQReset, uverbs.WQReady); err != nil {
		return err
	}
	if c == nil {
		return nil
	}
	if err := t.verbs.AttachCounters(t.receiver.Queue, c.set); err != nil {
		t.warn(sharedCounterWarning, err)
		t.describeCounters()
		return nil
	}
	c.attached = true
	t.port.addQueues(-1)
	return nil
}

func (d *Device) dialCounters() (*rdmanl.Conn, error) {
	if !d.card.ByNetlink {
		return nil, errors.New("RDMA netlink does not list the device")
	}
	conn, err := rdmanl.Dial(d.kernel)
	if err == nil {
		d.objects.Push(conn.Close)
	}
	return conn, err
}

func (d *Device) netlinkCounter() (*dropCounter, error) {
	conn, err := d.dialCounters()
	if err != nil {
		return nil, err
	}
	return newDropCounter(func() (uint32, error) {
		counters, err := conn.PortCounters(d.card.Port)
		value, ok := counters[outOfBuffer]
		if err == nil && !ok {
			err = fmt.Errorf("the port has no %s counter", outOfBuffer)
		}
		return uint32(value), err
	})
}

func readSysfsCounter(k sys.Kernel, card *discover.Card) (uint32, error) {
	text, err := fs.ReadFile(k.Sysfs(), fmt.Sprintf("class/infiniband/%s/ports/%d/hw_counters/%s", card.Port.Device, card.Port.Number, outOfBuffer))
	if err != nil {
		return 0, err
	}
	value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	return uint32(value), err
}

// Drops implements [backend.Device].
func (d *Device) Drops(total *drop.Counts) {
	var unreadable error
	if d.port.queues > 0 && d.port.dropCounter != nil {
		d.port.update()
		unreadable = d.port.failure
	}
	total[drop.OutOfBuffer] += d.port.ours
	for _, t := range d.tiles {
		total[drop.ReceiveError] += t.discarded
		if t.counter != nil {
			total[drop.OutOfBuffer] += t.counter.update()
			unreadable = cmp.Or(unreadable, t.counter.failure)
		}
	}
	d.counterAlarm.Note(unreadable, d.cfg.Report)
}

// TileDrops implements [backend.TileCounter].
func (d *Device) TileDrops(tile int, total *drop.Counts) {
	for _, t := range d.queuesOf(tile) {
		total[drop.ReceiveError] += t.discarded
		if t.counter != nil {
			total[drop.OutOfBuffer] += t.counter.total
		}
	}
}

// BindCounters gives a tile's send queue pair a counter set of its own, which
// the caller must unbind before Close.
func (d *Device) BindCounters(tile int) (*rdmanl.QPCounters, error) {
	conn, err := d.dialCounters()
	if err != nil {
		return nil, err
	}
	return conn.BindQP(d.card.Port, d.tiles[tile].sender.Number)
}
