package ring

import (
	"bytes"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const unpackEntries, unpackStride = 128, 1024

// unpackRig is a queue with a sound packet at the start of every stride.
type unpackRig struct {
	*RX
	burst    backend.Burst
	failures []error
}

func newUnpackRig(t testing.TB, striding bool) *unpackRig {
	entries, size := unpackEntries, unpackEntries*unpackStride
	if striding {
		entries, size = 2, 2*StridingBuffer
	}
	region, err := mem.Map(mem.System{}, size+os.Getpagesize())
	if err == nil { // so that a read past the last buffer is a fault
		err = unix.Mprotect(region.Bytes[size:], unix.PROT_NONE)
	}
	if err != nil {
		t.Fatal(err)
	}
	pool := mem.NewPool(region, unpackStride, size/unpackStride, 0)
	t.Cleanup(func() { pool.Close() })
	for at, frame := 0, (testframe.Spec{}).Build(); at < size; at += StridingBuffer / Strides {
		copy(region.Bytes[at:], frame)
	}
	memory := func(n, each int) Memory {
		return Memory{Entries: mem.Addr(testutil.Mapped(t, n*each)), Size: n, Record: mem.Addr(testutil.Mapped(t, 8))}
	}
	r := &unpackRig{burst: backend.Burst{Rules: new(atomic.Pointer[classify.Table]), Drops: new(drop.Counts)}}
	r.burst.Rules.Store(newJudge(t, nil).tables[0])
	r.RX = NewRX(RXConfig{
		WQ: memory(entries, EntrySize(striding)), CQ: NewCQ(memory(unpackEntries, CQESize), 0), Pool: pool, Room: testRoom,
		Striding: striding, Compressed: true, Failed: func(err error) { r.failures = append(r.failures, err) },
	}, size/unpackStride)
	return r
}

func strided(entry, first, strides, size int) cqe {
	e := completion(strides<<16|size, false)
	e.wqeID, e.wqeCounter = be16(uint16(entry)), be16(uint16(first))
	return e
}

func TestAMisplacedPacketFailsTheQueue(t *testing.T) {
	for name, next := range map[string]cqe{"stride": strided(0, 2, 1, 60), "entry": strided(1, 1, 1, 60)} {
		r := newUnpackRig(t, true)
		for n, e := range []cqe{strided(0, 0, 1, 60), next, strided(0, 2, 1, 60)} {
			write(r.CQ, uint32(n), e)
		}
		if r.Poll(&r.burst) != 3 || r.burst.N != 1 || r.burst.Drops[drop.ReceiveError] != 2 || len(r.failures) != 1 {
			t.Errorf("wrong %s: %d delivered; drops %v; failures %v", name, r.burst.N, r.burst.Drops.Named(), r.failures)
		}
	}
}

func TestAFillerAfterAFullBurstIsReposted(t *testing.T) {
	r := newUnpackRig(t, true)
	title := strided(0, 0, 0, backend.BurstSize+1)
	title.opOwn |= cqeCompressed << 2
	write(r.CQ, 0, title)
	for i := range uint32(backend.BurstSize + 1) {
		count := uint32(1<<16 | 60)
		if i == backend.BurstSize {
			count = fillerBit | (Strides-backend.BurstSize)<<16
		}
		mem.At[[8]miniCQE](r.CQ.addr(max(i/8*8, 1)))[i%8].byteCnt = be32(count)
	}
	first := r.Poll(&r.burst)
	r.Recycle()
	if second := r.Poll(&r.burst); first != backend.BurstSize || second != 0 || be32(*r.WQ.record(recordReceive)) != 3 {
		t.Errorf("took %d and %d; %d entries posted", first, second, be32(*r.WQ.record(recordReceive)))
	}
}

func TestStridingCountersWrap(t *testing.T) {
	for _, wrap := range []uint64{1 << 16, 1 << 24, 1 << 32} {
		r := newUnpackRig(t, true)
		n := uint32(wrap - unpackEntries)
		r.CQ.consumed, r.finished, r.unpacker.taken = n, n, n
		for i := range uint32(2 * unpackEntries) {
			write(r.CQ, n+i, strided(int(n+i), 0, Strides, 60))
			waiting, _ := r.Fill()
			r.burst.N = 0
			r.Poll(&r.burst)
			if r.Recycle(); waiting != unpackEntries || r.burst.N != 1 || be32(*r.WQ.record(recordReceive)) != (n+i+3)&0xffff {
				t.Fatalf("at %#x: %d waiting, %d packets; %v", n+i, waiting, r.burst.N, r.failures)
			}
		}
	}
}

// Whatever the completions say, polling ends, and each packet lies in one buffer.
func FuzzUnpack(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 2))
	for seed := range 200 {
		var memory []byte
		for n := range 1 + random.IntN(20) {
			e := strided(0, n, []int{0, 1, 1, 1, Strides - 1, random.IntN(1 << 16)}[random.IntN(6)]*(seed&1), []int{2, 9, 60, 60, 603, 0xffff}[random.IntN(6)])
			e.opOwn |= []uint8{0, 0, cqeCompressed << 2, uint8(random.Uint32()) &^ 1}[random.IntN(4)]
			memory = append(memory, mem.BytesOf(&e)...)
		}
		f.Add(memory, seed&1 != 0, uint8(seed/2%2*120))
	}
	rigs := map[bool]*unpackRig{false: newUnpackRig(f, false), true: newUnpackRig(f, true)}
	f.Fuzz(func(t *testing.T, memory []byte, striding bool, start uint8) {
		r, buffer := rigs[striding], uintptr(testRoom)
		if striding {
			buffer = StridingBuffer
		}
		cq := NewCQ(r.CQ.Memory, 0)
		cq.consumed = uint32(start)
		for i := 0; i < len(memory) && i < unpackEntries*CQESize; i += CQESize {
			copy(mem.Slice[byte](cq.addr(cq.consumed+uint32(i/CQESize)), CQESize), memory[i:])
		}
		r.Restart(r.WQ, cq)
		r.failures = nil
		for range unpackEntries {
			if waiting, size := r.Fill(); waiting < 0 || waiting > size {
				t.Fatalf("Fill is %d of %d", waiting, size)
			}
			*r.burst.Drops, r.burst.N = drop.Counts{}, 0
			taken, counted := r.Poll(&r.burst), uint64(0)
			for _, n := range r.burst.Drops {
				counted += n
			}
			if uint64(taken) != counted+uint64(r.burst.N) || len(r.failures) > 1 {
				t.Fatalf("took %d: %d delivered, %d dropped; %d failures", taken, r.burst.N, counted, len(r.failures))
			}
			for _, d := range r.burst.Descs[:r.burst.N] {
				inside := false
				for _, base := range r.frames {
					inside = inside || d.Frame >= base && d.Frame+uintptr(len(d.Bytes())) <= base+buffer
				}
				if !inside || len(d.Bytes()) > testRoom || !bytes.HasPrefix(d.Bytes(), []byte{2, 0, 0, 0, 0, 2}) {
					t.Fatalf("a packet of %d bytes at offset %#x", len(d.Bytes()), d.Frame-r.frames[0])
				}
			}
			r.Recycle()
		}
	})
}
