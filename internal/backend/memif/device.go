// Package memif takes packets from another program through shared memory, as a
// [backend.Device]. It is the protocol's client, so it owns the memory, and
// handlers read packets where the server wrote them.
package memif

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/memif/shm"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const (
	// bufferSize is what DPDK and VPP use. A longer frame comes in several buffers.
	bufferSize = 2048
	// MTU bounds replies.
	MTU = 9000
	// DPDK announces frames with no barrier before it looks whether to interrupt,
	// so a tile that is just falling asleep can miss its signal.
	missedSignalInterval = 250 * time.Millisecond
)

// A Device is a connection to a memif server.
type Device struct {
	cfg    backend.Config
	client *shm.Client
	info   backend.Info
	rx     []*receiver
	tx     []*sendring.Ring

	closing   chan struct{}
	watchers  sync.WaitGroup
	resources undo.Stack
}

// Open connects to the socket at cfg.Interface. Packets may come at once.
func Open(cfg backend.Config) (*Device, error) {
	client, err := shm.Dial(cfg.Interface)
	if err != nil {
		return nil, fmt.Errorf("%w%s", err, fixFor(err))
	}
	d := &Device{cfg: cfg, client: client, closing: make(chan struct{})}
	if err := d.connect(); err != nil {
		return nil, errors.Join(fmt.Errorf("connecting to %s with %d tiles: %w; the server needs a queue for each tile, and takes one client", cfg.Interface, cfg.Tiles, err), d.Close())
	}
	d.watchers.Go(d.watchServer)
	d.watchers.Go(d.repeatSignals)
	return d, nil
}

func fixFor(err error) string {
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
		return "; start the server first, and give DPDK socket-abstract=no"
	case errors.Is(err, unix.EACCES):
		return "; this user must be allowed to write to the socket, as by the output's option group="
	}
	return ""
}

func (d *Device) connect() error {
	if d.cfg.Tiles > d.client.MaxRings {
		return fmt.Errorf("the server takes at most %d rings", d.client.MaxRings)
	}
	d.cfg.RingSize = min(d.cfg.RingSize, d.client.MaxRingSize)
	d.cfg.SendSize = min(d.cfg.SendSize, d.client.MaxRingSize)
	d.info = backend.Info{Device: d.client.ServerName, Features: map[string]string{"ring_size": strconv.Itoa(d.cfg.RingSize)}}
	for id := range d.cfg.Tiles {
		if err := d.addTile(id); err != nil {
			return err
		}
	}
	if err := d.client.Connect(); err != nil {
		return err
	}
	for _, q := range d.rx {
		q.start()
	}
	return nil
}

// addTile lays out one region as receive frames, spares, send frames, and the rings.
func (d *Device) addTile(id int) error {
	c := &d.cfg
	stride, sendRoom := backend.FrameStride(bufferSize), backend.FrameRoom(MTU)
	sendAt, sendStride := stride*(c.RingSize+c.Spares), backend.FrameStride(sendRoom)
	rxAt := sendAt + sendStride*c.SendSize
	txAt := rxAt + shm.RingBytes(c.RingSize)
	region, index, err := d.client.AddRegion(txAt + shm.RingBytes(c.SendSize))
	if err != nil {
		return err
	}
	pool := mem.NewPool(region, stride, c.RingSize, c.Spares)
	d.resources.Push(pool.Close)
	rx, err := d.addRing(region, shm.Place{Region: index, Offset: rxAt}, c.RingSize, id, false)
	if err != nil {
		return err
	}
	tx, err := d.addRing(region, shm.Place{Region: index, Offset: txAt}, c.SendSize, id, true)
	if err != nil {
		return err
	}
	q, err := newReceiver(rx, index, pool, c)
	if err != nil {
		return err
	}
	d.resources.Push(q.large.Close)
	d.rx = append(d.rx, q)
	ring := &sendring.Ring{Base: pool.Frame(0) + uintptr(sendAt), Stride: uintptr(sendStride), Room: sendRoom, Frames: make([]sendring.Outgoing, c.SendSize)}
	ring.Attach(&transmitter{shared: tx, ring: ring, region: index, base: pool.Frame(0)})
	d.tx = append(d.tx, ring)
	return nil
}

func (d *Device) addRing(region *mem.Region, at shm.Place, size, id int, toServer bool) (shm.Ring, error) {
	interrupt, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return shm.Ring{}, fmt.Errorf("making an event descriptor: %w", err)
	}
	d.resources.Push(func() error { return unix.Close(interrupt) })
	ring := shm.NewRing(region.Bytes[at.Offset:], size, interrupt)
	return ring, d.client.AddRing(&ring, id, at, toServer)
}

func (d *Device) watchServer() {
	err := d.client.Wait()
	select {
	case <-d.closing:
	default:
		d.cfg.Report(backend.Event{Kind: backend.DeviceLost, Tile: -1, Err: err})
	}
}

func (d *Device) repeatSignals() {
	tick := time.NewTicker(missedSignalInterval)
	defer tick.Stop()
	for {
		select {
		case <-d.closing:
			return
		case <-tick.C:
		}
		for _, q := range d.rx {
			if r := &q.ring; r.WantsInterrupt() && r.Head()-r.Tail() != uint16(r.Size()) {
				r.Signal()
			}
		}
	}
}

// Info implements [backend.Device].
func (d *Device) Info() backend.Info { return d.info }

// Queues implements [backend.Device].
func (d *Device) Queues(tile int) []backend.Queue { return []backend.Queue{d.rx[tile]} }

// SendRing implements [backend.Device]. A millrace daemon takes no frames back, so
// behind one there is none, and replies fail at once.
func (d *Device) SendRing(tile int) *sendring.Ring {
	if d.client.ServerName == shm.Name {
		return nil
	}
	return d.tx[tile]
}

// The server chooses what to send, and counts what finds a ring full. So the
// device has nothing to steer, and no drops of its own.
func (*Device) SetScope(*backend.Scope) error { return nil }
func (*Device) Remove([]flow.Rule) error      { return nil }
func (*Device) Drops(*drop.Counts)            {}

// Add implements [backend.Device].
func (*Device) Add(rules []flow.Rule) error {
	for _, r := range rules {
		if r.HasTile {
			return fmt.Errorf("%v: a memif's server chooses each frame's ring: %w; remove tile=", r, errors.ErrUnsupported)
		}
	}
	return nil
}

// Close implements [backend.Device].
func (d *Device) Close() error {
	close(d.closing)
	err := d.client.Close()
	d.watchers.Wait()
	return errors.Join(err, d.resources.Run())
}
