package ring

import (
	"math/rand/v2"
	"testing"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestExchangeLeavesEachFrameInOnePlace(t *testing.T) {
	const size, stride = 32, 192
	pool := mem.NewPool(testutil.Must(mem.Map(mem.System{}, 2*size*stride)), stride, size, 0)
	defer pool.Close()
	entries := mem.Cast[dataSegment](testutil.Mapped(t, size*SegmentSize))
	q := &RX{RXConfig: RXConfig{WQ: Memory{Entries: mem.Addr(entries), Size: size}, Pool: pool}, frames: make([]uintptr, size), slots: make([]uint16, size)}
	for slot := range size {
		q.place(slot, pool.Frame(slot))
	}
	r := &sendring.Ring{Base: pool.Frame(size), Stride: stride, Room: stride, Frames: make([]sendring.Outgoing, size)}
	r.Attach(nil)
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 500 {
		var received []uintptr
		for slot, step := random.IntN(size), 1+random.IntN(2); slot < size; slot += step {
			received = append(received, q.frames[slot])
		}
		first, given := r.Posted, len(received)
		if round%5 == 0 && given < size {
			received = append(received, received[0]) // it must be copied
		}
		q.Exchange(r, received)
		for i, frame := range received {
			if (r.Addr(first+uint32(i)) == frame) != (i < given) {
				t.Fatalf("round %d: frame %d of %d is not where it should be", round, i, given)
			}
		}
		r.Complete(r.Posted)
		seen := map[uintptr]bool{}
		for slot, frame := range q.frames {
			if entries[slot].addr != be64(uint64(frame)) || int(q.slots[pool.Index(frame)]) != slot {
				t.Fatalf("round %d: entry %d does not have its frame", round, slot)
			}
			seen[frame], seen[r.Buffers[slot]] = true, true
		}
		if len(seen) != 2*size {
			t.Fatalf("round %d: %d frames are left of %d", round, len(seen), 2*size)
		}
	}
}
