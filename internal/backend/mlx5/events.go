package mlx5

import (
	"errors"
	"fmt"
	"os"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

type direction uint64

const (
	receiving direction = iota
	sending
)

func (d direction) String() string { return [...]string{"receive", "send"}[d] }

// eventID is how the kernel names a queue in its events.
func eventID(id int, of direction) uint64 { return uint64(id)<<1 | uint64(of) }

// watchEvents reports the device's events until stop closes the file. Unread
// ones would pile up in the kernel.
func (d *Device) watchEvents(file *os.File) (stop func() error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			var e uverbs.Event
			_, err := file.Read(mem.BytesOf(&e))
			if errors.Is(err, os.ErrClosed) {
				return
			}
			if err != nil || e.Type == uverbs.EventDeviceFatal {
				lost := fmt.Errorf("%s has failed or was removed", d.card.Port.Device)
				if err != nil {
					lost = fmt.Errorf("%w: %w", lost, err)
				}
				d.cfg.Report(backend.Event{Kind: backend.DeviceLost, Tile: -1, Err: lost})
				return
			}
			d.handleEvent(e)
		}
	}()
	return func() error {
		err := file.Close()
		<-done
		return err
	}
}

// handleEvent ignores link events: the engine hears of those from rtnetlink,
// for every back end and for the interface that the user named.
func (d *Device) handleEvent(e uverbs.Event) {
	id, of := e.Element>>1, direction(e.Element&1)
	if id >= uint64(len(d.health)) {
		return
	}
	switch e.Type {
	case uverbs.EventCQError:
		d.health[id][of].overran.Store(true)
		d.reportFailure(int(id), of, fmt.Errorf("the %v completion queue overran", of))
	case uverbs.EventQPFatal, uverbs.EventQPRequest, uverbs.EventQPAccess, uverbs.EventWorkQueueDead:
		d.reportFailure(int(id), of, fmt.Errorf("the card stopped the %v queue", of))
	}
}

func (d *Device) reportFailure(id int, of direction, err error) {
	d.health[id][of].failed.Store(true)
	d.cfg.Report(backend.Event{Kind: backend.QueueFailed, Tile: id % d.cfg.Tiles, Err: err})
}
