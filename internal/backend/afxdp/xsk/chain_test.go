package xsk

import (
	"bytes"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

func TestAbandonedChainsAreSkipped(t *testing.T) {
	const bufferSize, room, whole = 3072, 9100, 3
	type arrival struct{ payload, buffers int }
	region := testutil.Must(mem.Map(mem.System{}, handSize*largeChunk+backend.BurstSize*room))
	defer region.Close()
	q := &RX{rx: handRing[unix.XDPDesc](), fill: handRing[uint64](), consumed: nearWrap, base: mem.Addr(region.Bytes), chunk: largeChunk}
	q.joined.room = room
	for i := range q.joined.frames {
		q.joined.frames[i] = mem.Addr(region.Bytes[handSize*largeChunk+i*room:])
	}
	q.stock(handSize)
	q.filled, *q.fill.producer = nearWrap+handSize, nearWrap+handSize
	rules := new(atomic.Pointer[classify.Table])
	rules.Store(classify.New([]classify.Entry{{Rule: flow.MustParse("udp:9000")}}))

	for _, arrivals := range [][]arrival{
		{{8000, whole}, {8000, whole}, {8000, 2}},
		{{8000, 1}},
		{{8000, 1}, {8000, whole}, {10, whole}},
		{{8000, 2}, {8000, 1}, {10, whole}, {4000, whole}},
		{{10, whole}, {8000, 2}, {4000, whole}, {8000, 1}},
	} {
		var want, got [][]byte
		for i, a := range arrivals {
			spec := testframe.Spec{Payload: bytes.Repeat([]byte{byte(i)}, a.payload)}
			if i%2 == 1 {
				spec.VLANs = []uint16{5}
				spec.Src, spec.Dst = netip.MustParseAddrPort("[fd00::1]:1000"), netip.MustParseAddrPort("[fd00::2]:9000")
			}
			buffers := slices.Collect(slices.Chunk(spec.Build(), bufferSize))
			for n, buffer := range buffers[:min(a.buffers, len(buffers))] {
				d := unix.XDPDesc{Addr: *q.fill.at(*q.fill.consumer) + headroom, Len: uint32(len(buffer))}
				if n < len(buffers)-1 {
					d.Options = unix.XDP_PKT_CONTD
				}
				copy(region.Bytes[d.Addr:], buffer)
				*q.rx.at(*q.rx.producer) = d
				*q.fill.consumer++
				*q.rx.producer++
			}
			if a.buffers == whole {
				want = append(want, spec.Payload)
			}
		}
		b := &backend.Burst{Rules: rules, Drops: new(drop.Counts)}
		received := q.Poll(b)
		for i := range b.N {
			got = append(got, b.Descs[i].Payload())
		}
		if received != len(want) || !slices.EqualFunc(got, want, bytes.Equal) || *b.Drops != (drop.Counts{}) {
			t.Fatalf("%v: %d received and %d delivered, want %d; drops %v", arrivals, received, len(got), len(want), b.Drops.Named())
		}
		if received > 0 {
			q.Recycle()
		}
		frames := slices.Compact(slices.Sorted(slices.Values(q.fill.entries)))
		if *q.rx.consumer != *q.rx.producer || *q.fill.producer-*q.fill.consumer != handSize || len(frames) != handSize {
			t.Fatalf("%v: consumed to %#x of %#x, and the fill ring has %x", arrivals, *q.rx.consumer, *q.rx.producer, frames)
		}
	}
}

func FuzzStatedSize(f *testing.F) {
	f.Add(testframe.Spec{VLANs: []uint16{5, 6}}.Build())
	f.Add(testframe.Spec{}.Build()[:15])
	f.Fuzz(func(t *testing.T, frame []byte) {
		if size, ok := statedSize(frame); ok != (size > 0) {
			t.Errorf("size %d, known %v", size, ok)
		}
	})
}

func TestAFrameFitsABufferRoundedDownToKiB(t *testing.T) {
	for _, driver := range []string{"ixgbe", "igb", "igc"} {
		zeroCopy := Config{Driver: driver, Room: backend.FrameRoom(1500), ZeroCopy: true}
		if buffer := (zeroCopy.Chunk() - headroom) &^ 1023; buffer < zeroCopy.Room {
			t.Errorf("%s would drop frames over %d bytes", driver, buffer)
		}
		// The program is kept when zero-copy is refused, so its limit must suit both.
		copying := Config{Driver: driver, Room: zeroCopy.Room}
		if copying.Chunk() != smallChunk || copying.MaxFrame() != zeroCopy.MaxFrame() {
			t.Errorf("%s in copy mode: chunks of %d, frames of %d", driver, copying.Chunk(), copying.MaxFrame())
		}
	}
	if other := (Config{Driver: "ice", Room: backend.FrameRoom(1500), ZeroCopy: true}); other.Chunk() != smallChunk {
		t.Errorf("ice has chunks of %d", other.Chunk())
	}
}
