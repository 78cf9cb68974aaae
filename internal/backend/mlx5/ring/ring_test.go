package ring

import (
	"bytes"
	"encoding/binary"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// These tests play the card by hand, for what the software NIC cannot reach.

func queueMemory(t *testing.T, size, entrySize int) Memory {
	return Memory{Entries: mem.Addr(testutil.Mapped(t, size*entrySize)), Size: size, Record: mem.Addr(testutil.Mapped(t, 8))}
}

func write(q *CQ, n uint32, e cqe) {
	e.opOwn |= uint8(n / uint32(q.Size) & 1)
	*mem.At[cqe](q.addr(n)) = e
}

// receive writes completion n, for the entry of that number.
func receive(q *RX, n uint32, e cqe) {
	e.wqeCounter = be16(uint16(n))
	write(q.CQ, n, e)
}

func handRX(t *testing.T, size int, failed func(error)) (*RX, *backend.Burst) {
	region, err := mem.Map(mem.System{}, size*1024)
	if err != nil {
		t.Fatal(err)
	}
	pool := mem.NewPool(region, 1024, size, 0)
	t.Cleanup(func() { pool.Close() })
	for i := range size {
		copy(region.Bytes[i*1024:], testframe.Spec{}.Build())
	}
	cq := NewCQ(queueMemory(t, size, CQESize), mem.Addr(testutil.Mapped(t, 4096)))
	b := &backend.Burst{Rules: new(atomic.Pointer[classify.Table]), Drops: new(drop.Counts)}
	b.Rules.Store(newJudge(t, nil).tables[0])
	return NewRX(RXConfig{WQ: queueMemory(t, size, SegmentSize), CQ: cq, Pool: pool, Room: testRoom, Failed: failed}, size), b
}

func TestReceiveCountersWrap(t *testing.T) {
	const size = 8
	for _, wrap := range []uint64{1 << 16, 1 << 24, 1 << 32} {
		q, b := handRX(t, size, nil)
		produced := uint32(wrap - 2*size)
		q.CQ.consumed, q.finished = produced, produced
		for range 12 {
			for range 3 {
				receive(q, produced, completion(60, false))
				produced++
			}
			if waiting, _ := q.Fill(); waiting != 3 {
				t.Fatalf("%d waiting at %d", waiting, produced)
			}
			for b.N = 0; q.Poll(b) > 0; {
				q.Recycle()
			}
			q.CQ.arm()
			cq, arm, wq := be32(*q.CQ.record(0)), be32(*q.CQ.record(1)), be32(*q.WQ.record(0))
			if b.N != 3 || cq != produced&0xffffff || arm != cq || wq != (produced+size)&0xffff {
				t.Fatalf("at %#x: %d packets, and records %#x, %#x and %#x", produced, b.N, cq, arm, wq)
			}
		}
	}
}

func TestReceiveErrors(t *testing.T) {
	for syndrome, want := range map[uint8]struct {
		reason drop.Reason
		fatal  bool
	}{
		syndromeLength: {drop.TooLong, false}, 0x22: {drop.ReceiveError, false},
		syndromeOperation: {drop.ReceiveError, true}, syndromeProtection: {drop.ReceiveError, true}, syndromeFlushed: {drop.None, true},
	} {
		reports := 0
		q, b := handRX(t, 8, func(error) { reports++ })
		e := cqe{opOwn: cqeReceiveError << 4}
		mem.BytesOf(&e)[55] = syndrome
		write(q.CQ, 0, e)
		write(q.CQ, 1, e)
		taken := q.Poll(b)
		q.Recycle()
		var drops drop.Counts
		if want.reason != drop.None {
			drops[want.reason] = 2
		}
		reposted := be32(*q.WQ.record(0)) == 10
		if *b.Drops != drops || taken != int(drops[want.reason]) || b.N != 0 || (reports == 1) != want.fatal || reposted == want.fatal {
			t.Errorf("syndrome %#x: took %d, dropped %v, reported %d times, reposted %v", syndrome, taken, b.Drops.Named(), reports, reposted)
		}
	}
}

func TestLongInlineHeadersWrapAroundTheQueue(t *testing.T) {
	for _, minInline := range []int{58, 78} {
		frames, uar := testutil.Mapped(t, 4096), testutil.Mapped(t, 4096)
		r := &sendring.Ring{Base: mem.Addr(frames), Stride: 1024, Room: 1024, Frames: make([]sendring.Outgoing, 2)}
		sq := queueMemory(t, 2*BlocksPerFrame(minInline, false), BlockSize)
		q := NewTX(TXConfig{SQ: sq, Number: 0x123, UAR: mem.Addr(uar), LKey: 9, MinInline: minInline}, r)
		q.blocks = 0xffff // the queue's last block, and the counter's
		frame := testframe.Spec{Payload: bytes.Repeat([]byte("payload"), 20)}.Build()
		r.Post(copy(r.Next(), frame), sendring.NoOffload)
		r.Flush()

		be, blocks := binary.BigEndian, mem.Slice[byte](sq.Entries, sq.Size*BlockSize)
		entry := bytes.Repeat(blocks, 2)[3*BlockSize:]
		entry = entry[:SegmentSize*int(entry[7])]
		data := entry[mem.RoundUp(30+minInline, SegmentSize):]
		if len(data) != SegmentSize || int(be.Uint16(entry[28:])) != minInline || be.Uint32(entry) != 0xffff<<8|opSend {
			t.Fatalf("entry %x", entry)
		}
		sent := append(bytes.Clone(entry[30:][:minInline]), mem.Slice[byte](uintptr(be.Uint64(data[8:])), int(be.Uint32(data)))...)
		if !bytes.Equal(sent, frame) || !bytes.Equal(uar[uarSend:][:8], entry[:8]) || be32(*sq.record(recordSend)) != 1 {
			t.Errorf("sent %x, with doorbell %x and record %d", sent, uar[uarSend:][:8], be32(*sq.record(recordSend)))
		}
	}
}
