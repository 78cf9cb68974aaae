package mlx5

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/undo"
)

// tileQueues is everything on the card that belongs to one tile, or to one of a
// tile's further receive queues, which come after all the tiles and do not send.
type tileQueues struct {
	*Device
	id          int // in Device.tiles
	frames      int
	unusedRings []byte
	uar         *uverbs.UAR
	pool        *mem.Pool
	lkey        uint32
	room        int
	channel     int

	receiver, sender workQueue
	rx               *ring.RX
	tx               *ring.TX
	send             *sendring.Ring
	counter          *tileCounter // nil without DEVX

	halted    repairKind // what Halt began on the receive queue
	discarded uint64     // packets that were still in it at Restart
}

// A workQueue is a receive queue or a send queue, and its completion queue.
type workQueue struct {
	uverbs.Queue
	memory ring.Memory
	cq     *ring.CQ

	objects, mappings undo.Stack
}

// closeQueue leaves the rings of an object that it could not destroy mapped
// until the context is gone.
func (t *tileQueues) closeQueue(p *workQueue) error {
	if err := p.objects.Run(); err != nil {
		t.memory.Push(p.mappings.Run)
		return err
	}
	return p.mappings.Run()
}

func (d *Device) openTiles() error {
	for id := range d.health {
		t := &tileQueues{Device: d, id: id, room: backend.FrameRoom(d.card.Physical.MTU)}
		d.tiles = append(d.tiles, t)
		for _, step := range []func() error{t.openUAR, t.openFrames, t.openChannel, t.openCounter, t.openRX, t.openTX} {
			if err := step(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *tileQueues) sends() bool { return t.id < t.cfg.Tiles }

// queuesOf returns a tile's own, and then its further receive queues.
func (d *Device) queuesOf(tile int) (queues []*tileQueues) {
	for id := tile; id < len(d.tiles); id += d.cfg.Tiles {
		queues = append(queues, d.tiles[id])
	}
	return queues
}

func (t *tileQueues) openUAR() (err error) {
	if t.uar, err = t.verbs.AllocUAR(); err == nil {
		t.objects.Push(func() error { return t.verbs.FreeUAR(t.uar) })
	}
	return err
}

func (t *tileQueues) openChannel() (err error) {
	if t.channel, err = t.verbs.CreateChannel(); err != nil {
		t.warn("an idle tile wakes every millisecond rather than on a packet: %v", err)
	} else {
		t.objects.Push(func() error { return unix.Close(t.channel) })
	}
	return nil
}

func (t *tileQueues) describe(m ring.Memory, of direction) uverbs.Ring {
	return uverbs.Ring{Entries: m.Entries, Size: m.Size, Record: m.Record, EventID: eventID(t.id, of)}
}

func (t *tileQueues) openCQ(p *workQueue, size, channel int, of direction) (uverbs.Queue, error) {
	m, err := t.mapRing(p, size, ring.CQESize)
	if err != nil {
		return uverbs.Queue{}, err
	}
	p.cq = ring.NewCQ(m, t.uar.Addr())
	q, err := t.verbs.CreateCQ(t.describe(m, of), t.uar, channel, t.id%max(1, t.verbs.CompletionVectors), of == receiving && t.opts.CQECompression)
	if err == nil {
		p.cq.Number = q.Number
		p.objects.Push(func() error { return t.verbs.DestroyCQ(q) })
	}
	return q, err
}

// newReceiver makes a work queue in its reset state, or nothing.
func (t *tileQueues) newReceiver() (p workQueue, err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, t.closeQueue(&p))
		}
	}()
	entries, completions := t.receiverSize()
	cq, err := t.openCQ(&p, completions, t.channel, receiving)
	if err != nil {
		return p, err
	}
	if p.memory, err = t.mapRing(&p, entries, ring.EntrySize(t.opts.StridingRQ)); err != nil {
		return p, err
	}
	entriesRing := t.describe(p.memory, receiving)
	entriesRing.EndPadding = !t.opts.NoEndPadding
	wq, err := t.verbs.CreateWQ(entriesRing, t.pd, cq, t.opts.StridingRQ)
	if err == nil {
		p.Queue = wq
		p.objects.Push(func() error { return t.verbs.DestroyWQ(wq) })
	}
	return p, err
}

// firstReceiver gives up, for all tiles, the optional features that the kernel
// refuses although its capabilities promised them.
func (t *tileQueues) firstReceiver() (workQueue, error) {
	p, refusal := t.newReceiver()
	if refusal == nil || t.id > 0 {
		return p, refusal
	}
	striding, compression := t.opts.StridingRQ, t.opts.CQECompression
	for _, without := range []struct {
		striding, compression bool
		name                  string
	}{{true, false, "striding receive queues"}, {false, true, "CQE compression"}, {true, true, "striding receive queues and CQE compression"}} {
		if without.striding && !striding || without.compression && !compression {
			continue
		}
		t.opts.StridingRQ, t.opts.CQECompression = striding && !without.striding, compression && !without.compression
		if p, err := t.newReceiver(); err == nil {
			t.warn("the card refused "+without.name+": %v", refusal)
			return p, nil
		}
	}
	return workQueue{}, refusal
}

func (t *tileQueues) openRX() (err error) {
	t.objects.Push(func() error { return t.closeQueue(&t.receiver) })
	t.receiver, err = t.firstReceiver()
	if err == nil {
		err = t.startWQ()
	}
	if err != nil {
		return err
	}
	cfg := ring.RXConfig{
		WQ: t.receiver.memory, CQ: t.receiver.cq, Pool: t.pool, Room: t.room, LKey: t.lkey, Channel: t.channel, Trust: t.cfg.Trust,
		Striding: t.opts.StridingRQ, Compressed: t.opts.CQECompression, NoVector: t.opts.NoVector,
		Failed: func(err error) { t.reportFailure(t.id, receiving, err) },
	}
	if !cfg.Compressed { // which leaves out the packets' times
		cfg.Clock = t.clock
	}
	t.rx = ring.NewRX(cfg, t.frames)
	t.feature("timestamps", cfg.Clock != nil)
	t.feature("end_padding", !t.opts.NoEndPadding)
	t.feature("striding_rq", cfg.Striding)
	t.feature("cqe_compression", cfg.Compressed)
	t.feature("vector", t.rx.UsesVector())
	return nil
}

func (t *tileQueues) openTX() error {
	if !t.sends() {
		return nil
	}
	t.objects.Push(func() error { return t.closeQueue(&t.sender) })
	if t.verbs.Checksums && !t.opts.NoChecksumOffload {
		t.send.Offloads = sendring.OffloadPlain
		if t.verbs.GRE {
			t.send.Offloads = sendring.OffloadTunnel
		}
	}
	if err := t.openSender(); err != nil {
		return err
	}
	t.feature("multi_packet_send", t.tx.MultiPacketSize > 0)
	t.feature("inline_send", t.tx.InlineFrames)
	t.feature("checksum_offload", t.send.Offloads != sendring.NoOffload)
	return nil
}

func (t *tileQueues) openSender() error {
	p := &t.sender
	cq, err := t.openCQ(p, t.cfg.SendSize, uverbs.NoChannel, sending)
	if err != nil {
		return err
	}
	if p.memory, err = t.mapRing(p, t.sendBlocks(), ring.BlockSize); err != nil {
		return err
	}
	if p.Queue, err = t.verbs.CreateSendQP(t.describe(p.memory, sending), t.pd, cq, t.uar); err != nil {
		return err
	}
	qp := p.Queue
	p.objects.Push(func() error { return t.verbs.DestroyQP(qp) })
	return t.startSender()
}

func (t *tileQueues) startSender() error {
	if err := t.verbs.StartQP(t.sender.Queue); err != nil {
		return err
	}
	cfg := ring.TXConfig{
		SQ: t.sender.memory, CQ: t.sender.cq, Number: t.sender.Number, UAR: t.uar.Addr(), LKey: t.lkey,
		MinInline: t.verbs.MinInline, InlineFrames: t.opts.InlineSend, NoVector: t.opts.NoVector,
		Failed: func(err error) { t.reportFailure(t.id, sending, err) },
	}
	if !t.opts.NoMultiPacket {
		cfg.MultiPacketSize = t.verbs.MaxSendEntry
	}
	t.tx = ring.NewTX(cfg, t.send)
	return nil
}
