package afxdp

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/afxdp/xsk"
)

// Grow implements [backend.Grower]. Until a queue is served, its packets go to the
// kernel. After an error nothing has changed, and it can be called again.
//
// There is no Shrink: the kernel refuses to remove a queue that has a socket
// (ethnl_set_channels).
func (d *Device) Grow() (grew bool, err error) {
	if d.filter == nil {
		return false, errClosed
	}
	d.port.refresh(d.cfg.Host.Links())
	queues := d.port.RXQueues
	if queues <= len(d.sockets) {
		return false, nil
	}
	if d.placed > 0 && !d.allQueuesOn(0, queues) {
		return false, fmt.Errorf("AF_XDP leaves the new queues of %s to the kernel's sockets, as other tiles would serve them and a rule says tile=0", d.port.Name)
	}
	if err := d.addSockets(queues, growTimeout); err != nil {
		if fix := fixFor(err); fix != "" {
			err = fmt.Errorf("%w; %s", err, fix)
		}
		return false, fmt.Errorf("AF_XDP serves only %d of the %d queues of %s: %w", len(d.sockets), queues, d.port.Name, err)
	}
	return true, nil
}

// addSockets serves all the queues below a number, or no more than before. It
// opens every socket before any gets packets, so that a failure loses none.
func (d *Device) addSockets(queues int, timeout time.Duration) error {
	var added []*xsk.Socket
	for queue := len(d.sockets); queue < queues; queue++ {
		s, err := d.openSocket(queue, timeout)
		if err != nil {
			return errors.Join(err, closeAll(added))
		}
		if d.stampKey != 0 {
			s.RX.ExpectStamps(d.stampKey)
		}
		added = append(added, s)
	}
	for i, s := range added {
		if err := d.filter.SetSocket(len(d.sockets)+i, s.FD()); err != nil {
			return errors.Join(err, closeAll(added)) // closing a socket takes it out of the map
		}
	}
	d.sockets = append(d.sockets, added...)
	return nil
}

// openSocket waits for the kernel to free what an earlier socket had.
func (d *Device) openSocket(queue int, timeout time.Duration) (*xsk.Socket, error) {
	cfg := d.socketConfig
	cfg.Queue = queue
	// A tile sends on its first queue, and a card can have fewer that send than that receive.
	if queue >= min(cfg.Tiles, d.port.TXQueues) {
		cfg.SendSize = 0
	}
	for start := time.Now(); ; time.Sleep(retryInterval) {
		s, err := xsk.Open(cfg)
		switch waited := time.Since(start); {
		case errors.Is(err, unix.EBUSY):
			if waited > timeout {
				return nil, fmt.Errorf("queue %d: %w", queue, errQueueBusy)
			}
		case errors.Is(err, xsk.ErrLockedMemory) && waited < min(timeout, memoryTimeout):
		default:
			return s, err
		}
	}
}

func (d *Device) closeSockets() error {
	err := closeAll(d.sockets)
	d.sockets = nil
	return err
}

// closeAll works in parallel, as each close waits for an RCU grace period.
func closeAll(sockets []*xsk.Socket) error {
	errs := make([]error, len(sockets))
	var closing sync.WaitGroup
	for i, s := range sockets {
		closing.Go(func() { errs[i] = s.Close() })
	}
	closing.Wait()
	return errors.Join(errs...)
}
