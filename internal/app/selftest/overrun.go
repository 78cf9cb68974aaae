package selftest

import (
	"errors"
	"fmt"
	"strings"

	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const (
	overrunSize = ringSize + 2*batchSize

	errNoDEVX = untried("the kernel gave no DEVX context")
)

func overrunChecks() []check {
	return []check{
		{name: "overrun_port", setup: setup{1, mlx5.Options{NoDEVX: true}}, run: (*rig).overrun},
		{name: "devx_on_verbs_queue", setup: oneTile, observes: true, run: observeDEVX},
		{name: "overrun_devx", setup: oneTile, run: func(r *rig) (string, error) {
			if !r.countsByTile() {
				return "", untried("the queue has no DEVX counter")
			}
			return r.overrun()
		}},
		{name: "overrun_after_repair", setup: oneTile, spends: true, run: func(r *rig) (string, error) {
			if _, err := r.breakAndRepair(r.breakReceiver); err != nil {
				return "", untried(err.Error()) // recover_receive judges that
			}
			return r.overrun()
		}},
	}
}

func (r *rig) countsByTile() bool { return r.Info().Features["drop_counter"] == "tile" }

func observeDEVX(r *rig) (string, error) {
	switch {
	case !r.Caps().DEVX:
		return "", errNoDEVX
	case r.countsByTile():
		return "a DEVX counter set can be attached to a verbs work queue", nil
	}
	return "a DEVX counter set was refused, so the port's is used", nil
}

// A counter is one of the places where the card might count a full ring.
type counter struct {
	name  string
	read  func() (uint32, error)
	start uint32
}

func (r *rig) driverDrops() (all, ofTile uint64) {
	var total, tile drop.Counts
	r.Drops(&total)
	r.TileDrops(0, &tile)
	return total[drop.OutOfBuffer], tile[drop.OutOfBuffer]
}

// counters returns the counters that can be read now, and names those that cannot.
func (r *rig) counters() (counters []counter, unread []string, release func() error) {
	bound, bindErr := r.BindCounters(0)
	release = func() error { return nil }
	if bindErr == nil {
		release = bound.Unbind
	}
	for _, c := range []counter{
		{name: "port", read: r.PortOutOfBuffer},
		{name: "QP-bound", read: func() (uint32, error) {
			if bindErr != nil {
				return 0, bindErr
			}
			values, err := bound.Read()
			return uint32(values[drop.OutOfBuffer.String()]), err
		}},
		{name: "DEVX", read: func() (uint32, error) {
			if !r.countsByTile() {
				return 0, errors.New("none")
			}
			_, ofTile := r.driverDrops()
			return uint32(ofTile), nil
		}},
	} {
		var err error
		if c.start, err = c.read(); err != nil {
			unread = append(unread, fmt.Sprintf("%s: %v", c.name, err))
		} else {
			counters = append(counters, c)
		}
	}
	return counters, unread, release
}

func (c counter) movement() string {
	now, err := c.read()
	if err != nil {
		return fmt.Sprintf("%s: %v", c.name, err)
	}
	return fmt.Sprintf("%s +%d", c.name, now-c.start)
}

// overrun sends more than a ring holds without polling it. Every frame must then
// arrive or be counted.
func (r *rig) overrun() (detail string, err error) {
	counters, unread, release := r.counters()
	defer func() { err = errors.Join(err, release()) }()
	before, _ := r.driverDrops()
	clear(r.arrivals)
	for range overrunSize / batchSize {
		batch := make([]probe, batchSize)
		for i := range batch {
			batch[i], _ = r.engineFrame(plain4, payloadSize, sendring.NoOffload)
		}
		if !r.send(batch...) {
			return "", errors.New("the card stopped sending while the receive ring was full")
		}
	}
	var counted int
	r.await(func() bool {
		now, _ := r.driverDrops()
		waiting, _ := r.RX(0).Fill()
		counted = int(now - before)
		return waiting+counted >= overrunSize
	})
	r.poll()
	lost := overrunSize - len(r.arrivals)
	var moved []string
	for _, c := range counters {
		moved = append(moved, c.movement())
	}
	detail = fmt.Sprintf("%d of %d frames were lost and the driver counted %d (%s)", lost, overrunSize, counted, strings.Join(append(moved, unread...), ", "))
	switch {
	case lost == 0:
		return "", untried(detail)
	case counted > lost && !r.countsByTile():
		return "", untried(detail + "; another program may be moving the port's counter")
	case counted != lost:
		return "", errors.New(detail)
	}
	return detail, r.stream(batchSize)
}
