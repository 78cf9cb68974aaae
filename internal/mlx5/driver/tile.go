package driver

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/mem"
	"github.com/millrace-io/millrace/internal/mlx5/ring"
	"github.com/millrace-io/millrace/internal/uverbs"
)

// tileQueues is everything on the card that belongs to one tile.
type tileQueues struct {
	*Device
	id   int
	uar  *uverbs.UAR
	pool *mem.Pool
	lkey uint32
	room int

	wq, qp uverbs.Queue
	rx     *ring.RX
	send   *backend.SendRing
}

func (d *Device) openTiles() error {
	for id := range d.cfg.Tiles {
		t := &tileQueues{Device: d, id: id, room: backend.FrameRoom(d.card.Physical.MTU)}
		d.tiles = append(d.tiles, t)
		for _, step := range []func() error{t.openUAR, t.openFrames, t.openRX, t.openTX} {
			if err := step(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *tileQueues) openUAR() (err error) {
	if t.uar, err = t.verbs.AllocUAR(); err == nil {
		t.objects.Push(func() error { return t.verbs.FreeUAR(t.uar) })
	}
	return err
}

// openFrames lays out one region as receive frames, spares, then send frames.
func (t *tileQueues) openFrames() error {
	stride, pooled := backend.FrameStride(t.room), t.cfg.RingSize+t.cfg.Spares
	region, err := mem.MapHuge(t.cfg.Kernel, stride*(pooled+t.cfg.SendSize))
	if err != nil {
		return err
	}
	t.pool = mem.NewPool(region, stride, t.cfg.RingSize, t.cfg.Spares)
	t.memory.Push(t.pool.Close)
	t.info.Features["pages"] = string(region.Pages)
	t.send = &backend.SendRing{Base: t.pool.Frame(pooled), Stride: uintptr(stride), Room: t.room, Frames: make([]backend.Outgoing, t.cfg.SendSize)}

	mr, lkey, err := t.verbs.Register(t.pd, region.Bytes, !t.opts.NoRelaxedOrdering)
	if err != nil && !t.opts.NoRelaxedOrdering {
		t.opts.NoRelaxedOrdering = true
		mr, lkey, err = t.verbs.Register(t.pd, region.Bytes, false)
	}
	if err != nil {
		return err
	}
	t.lkey = lkey
	t.objects.Push(func() error { return t.verbs.Deregister(mr) })
	t.feature("relaxed_ordering", !t.opts.NoRelaxedOrdering)
	return nil
}

// mapRing maps a queue's entries, and after them a page for its doorbell record.
func (t *tileQueues) mapRing(size, entrySize int) (ring.Memory, error) {
	bytes := mem.RoundUp(size*entrySize, os.Getpagesize())
	region, err := mem.Map(t.cfg.Kernel, bytes+os.Getpagesize())
	if err != nil {
		return ring.Memory{}, err
	}
	t.memory.Push(region.Close)
	return ring.Memory{Entries: mem.Addr(region.Bytes), Size: size, Record: mem.Addr(region.Bytes[bytes:])}, nil
}

func (t *tileQueues) describe(m ring.Memory, of direction) uverbs.Ring {
	return uverbs.Ring{Entries: m.Entries, Size: m.Size, Record: m.Record, EventID: eventID(t.id, of)}
}

func (t *tileQueues) openCQ(size, channel int, of direction) (*ring.CQ, uverbs.Queue, error) {
	m, err := t.mapRing(size, ring.CQESize)
	if err != nil {
		return nil, uverbs.Queue{}, err
	}
	cq := ring.NewCQ(m, t.uar.Addr())
	q, err := t.verbs.CreateCQ(t.describe(m, of), t.uar, channel, t.id%max(1, t.verbs.CompletionVectors))
	if err != nil {
		return nil, q, err
	}
	cq.Number = q.Number
	t.objects.Push(func() error { return t.verbs.DestroyCQ(q) })
	return cq, q, nil
}

func (t *tileQueues) openRX() error {
	channel, err := t.verbs.CreateChannel()
	if err != nil {
		t.warn("an idle tile wakes every millisecond rather than on a packet: %v", err)
	} else {
		t.objects.Push(func() error { return unix.Close(channel) })
	}
	cq, cqQueue, err := t.openCQ(t.cfg.RingSize, channel, receiving)
	if err != nil {
		return err
	}
	m, err := t.mapRing(t.cfg.RingSize, ring.SegmentSize)
	if err != nil {
		return err
	}
	if t.wq, err = t.verbs.CreateWQ(t.describe(m, receiving), t.pd, cqQueue); err != nil {
		return err
	}
	t.objects.Push(func() error { return t.verbs.DestroyWQ(t.wq) })
	if err := t.verbs.ModifyWQ(t.wq, uverbs.WQReset, uverbs.WQReady); err != nil {
		return err
	}
	t.rx = ring.NewRX(ring.RXConfig{
		WQ: m, CQ: cq, Pool: t.pool, Room: t.room, LKey: t.lkey, Channel: channel, Clock: t.clock, Trust: t.cfg.Trust, Failed: t.reportFailure,
	}, t.cfg.RingSize+t.cfg.Spares)
	return nil
}

func (t *tileQueues) openTX() error {
	caps := &t.verbs.Caps
	cq, cqQueue, err := t.openCQ(t.cfg.SendSize, uverbs.NoChannel, sending)
	if err != nil {
		return err
	}
	m, err := t.mapRing(t.cfg.SendSize*ring.BlocksPerFrame(caps.MinInline), ring.BlockSize)
	if err != nil {
		return err
	}
	if t.qp, err = t.verbs.CreateSendQP(t.describe(m, sending), t.pd, cqQueue, t.uar); err != nil {
		return err
	}
	t.objects.Push(func() error { return t.verbs.DestroyQP(t.qp) })
	if err := t.verbs.StartQP(t.qp); err != nil {
		return err
	}
	cfg := ring.TXConfig{SQ: m, CQ: cq, Number: t.qp.Number, UAR: t.uar.Addr(), LKey: t.lkey, MinInline: caps.MinInline, Failed: t.reportFailure}
	if caps.MultiPacket && !t.opts.NoMultiPacket {
		cfg.MultiPacketSize = caps.MaxSendEntry
	}
	if caps.Checksums && !t.opts.NoChecksumOffload {
		if t.send.Offloads = backend.OffloadPlain; caps.GRE {
			t.send.Offloads = backend.OffloadTunnel
		}
	}
	t.feature("multi_packet_send", cfg.MultiPacketSize > 0)
	t.feature("checksum_offload", t.send.Offloads != backend.NoOffload)
	ring.NewTX(cfg, t.send)
	return nil
}

func (t *tileQueues) reportFailure(err error) {
	t.cfg.Report(backend.Event{Kind: backend.QueueFailed, Tile: t.id, Err: err})
}
