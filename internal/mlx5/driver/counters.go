package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/discover"
	"github.com/millrace-io/millrace/internal/drop"
	"github.com/millrace-io/millrace/internal/rdmanl"
	"github.com/millrace-io/millrace/internal/sys"
)

const outOfBuffer = "out_of_buffer"

// A dropCounter widens one of the card's 32-bit counters, from its value at the
// start. It must be read at least once a wrap: 29 s at 148.8 Mpps.
type dropCounter struct {
	read  func() (uint32, error)
	last  uint32
	total uint64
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
	if now, err := c.read(); err == nil {
		c.total += uint64(now - c.last)
		c.last = now
	}
	return c.total
}

// openCounters finds the port's default set, at which mlx5_ib_modify_wq points
// every work queue. A set bound to a queue pair would stay at 0.
func (d *Device) openCounters() {
	var netlinkErr, err error
	if d.drops, netlinkErr = d.netlinkCounter(); netlinkErr == nil {
		d.info.Features["drop_counter"] = "port"
	} else if d.drops, err = newDropCounter(func() (uint32, error) { return readSysfsCounter(d.cfg.Kernel, d.card) }); err == nil {
		d.info.Features["drop_counter"] = "port-sysfs"
	} else {
		d.info.Features["drop_counter"] = "none"
		d.warn("packets that find a ring full are not counted: %v", errors.Join(netlinkErr, err))
	}
}

func (d *Device) dialCounters() (*rdmanl.Conn, error) {
	if !d.card.ByNetlink {
		return nil, errors.New("RDMA netlink does not list the device")
	}
	conn, err := rdmanl.Dial(d.cfg.Kernel)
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
	if d.drops != nil {
		total[drop.OutOfBuffer] += d.drops.update()
	}
}

// BindCounters gives a tile's send queue pair a counter set of its own, which
// the caller must unbind before Close.
func (d *Device) BindCounters(tile int) (*rdmanl.QPCounters, error) {
	conn, err := d.dialCounters()
	if err != nil {
		return nil, err
	}
	return conn.BindQP(d.card.Port, d.tiles[tile].qp.Number)
}
