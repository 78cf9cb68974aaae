package mlx5

import (
	"math/bits"
	"os"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// stridingEntries fills the ring's usual memory as nearly as a power of two can.
func (t *tileQueues) stridingEntries() int {
	fit := min(t.cfg.RingSize*backend.FrameStride(t.room)/ring.StridingBuffer, t.verbs.MaxCQ/ring.Strides)
	return 1 << (bits.Len(uint(max(fit, 2))) - 1)
}

func (t *tileQueues) receiverSize() (entries, completions int) {
	if t.opts.StridingRQ {
		return t.stridingEntries(), t.stridingEntries() * ring.Strides
	}
	return t.cfg.RingSize, t.cfg.RingSize
}

func (t *tileQueues) sendBlocks() int {
	return t.cfg.SendSize * ring.BlocksPerFrame(t.verbs.MinInline, t.opts.InlineSend)
}

// ringBytes is the size of a queue's entries, and of the page for its doorbell record.
func ringBytes(size, entrySize int) int {
	return mem.RoundUp(size*entrySize, os.Getpagesize()) + os.Getpagesize()
}

// openFrames lays out one region, near the card, as receive frames, spares, send
// frames, and then the rings.
func (t *tileQueues) openFrames() error {
	stride, queued := backend.FrameStride(t.room), t.cfg.RingSize
	if t.opts.StridingRQ {
		queued = max(queued, t.stridingEntries()*ring.StridingBuffer/stride+1)
	}
	frames := queued + t.cfg.Spares
	entries, completions := t.receiverSize()
	rings := ringBytes(completions, ring.CQESize) + ringBytes(entries, ring.EntrySize(t.opts.StridingRQ))
	if t.sends() {
		frames += t.cfg.SendSize
		rings += ringBytes(t.cfg.SendSize, ring.CQESize) + ringBytes(t.sendBlocks(), ring.BlockSize)
	}
	ringsAt := mem.RoundUp(stride*frames, os.Getpagesize())
	region, err := mem.MapHugeNear(t.kernel, ringsAt+rings, t.card.NUMANode)
	if err != nil {
		return err
	}
	if region.Unbound != nil {
		t.warn("packet memory may be on another NUMA node than the card: %v", region.Unbound)
	}
	t.unusedRings = region.Bytes[ringsAt:][:rings]
	region.Bytes = region.Bytes[:ringsAt] // the card may write packets only here
	t.pool = mem.NewPool(region, stride, queued, t.cfg.Spares)
	t.frames = frames
	t.memory.Push(t.pool.Close)
	t.info.Features["pages"] = string(region.Pages)
	if t.sends() {
		t.send = &sendring.Ring{
			Base: t.pool.Frame(queued + t.cfg.Spares), Stride: uintptr(stride), Room: t.room, Frames: make([]sendring.Outgoing, t.cfg.SendSize),
		}
	}
	return t.register(region.Bytes)
}

func (t *tileQueues) register(frames []byte) error {
	mr, lkey, err := t.verbs.Register(t.pd, frames, !t.opts.NoRelaxedOrdering)
	if err != nil && !t.opts.NoRelaxedOrdering {
		t.opts.NoRelaxedOrdering = true
		mr, lkey, err = t.verbs.Register(t.pd, frames, false)
	}
	if err != nil {
		return err
	}
	t.lkey = lkey
	t.objects.Push(func() error { return t.verbs.Deregister(mr) })
	t.feature("relaxed_ordering", !t.opts.NoRelaxedOrdering)
	return nil
}

// mapRing finds memory for a queue. One that replaces another gets a mapping of
// its own, since the two exist side by side for a while.
func (t *tileQueues) mapRing(p *workQueue, size, entrySize int) (ring.Memory, error) {
	length := ringBytes(size, entrySize)
	bytes := t.unusedRings
	if len(bytes) >= length {
		t.unusedRings = bytes[length:]
	} else {
		region, err := mem.Map(t.kernel, length)
		if err != nil {
			return ring.Memory{}, err
		}
		p.mappings.Push(region.Close)
		_ = region.Bind(t.card.NUMANode) // openFrames has warned of a refusal
		bytes = region.Bytes
	}
	return ring.Memory{Entries: mem.Addr(bytes), Size: size, Record: mem.Addr(bytes[length-os.Getpagesize():])}, nil
}
