package ring

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
)

func handTX(t *testing.T, size int) (*TX, *sendring.Ring) {
	r := &sendring.Ring{Base: mem.Addr(testutil.Mapped(t, size*1024)), Stride: 1024, Room: 1024, Frames: make([]sendring.Outgoing, size)}
	uar := mem.Addr(testutil.Mapped(t, 4096))
	return NewTX(TXConfig{
		SQ: queueMemory(t, size, BlockSize), CQ: NewCQ(queueMemory(t, size, CQESize), uar),
		UAR: uar,
	}, r), r
}

func TestSendCountersWrap(t *testing.T) {
	const size = 8
	for _, wrap := range []uint64{1 << 16, 1 << 24, 1 << 32} {
		q, r := handTX(t, size)
		n := uint32(wrap - 2*size)
		q.blocks, q.CQ.consumed, r.Posted, r.Flushed, r.Done = n, n, n, n, n
		for sent := range uint64(4 * size) {
			r.Post(60, sendring.NoOffload)
			r.Flush()
			control := binary.BigEndian.Uint32(mem.Slice[byte](q.SQ.Entries+uintptr(n%size)*BlockSize, 4))
			if r.Reap(); control != n&0xffff<<8|opSend || be32(*q.SQ.record(recordSend)) != (n+1)&0xffff || r.Sent != sent {
				t.Fatalf("at %#x: control word %#x, record %#x, %d sent", n, control, be32(*q.SQ.record(recordSend)), r.Sent)
			}
			write(q.CQ, n, cqe{wqeCounter: be16(uint16(n)), opOwn: cqeSent << 4})
			n++
			if r.Reap(); r.Sent != sent+1 || r.Free() != size || be32(*q.CQ.record(recordConsumed)) != n&0xffffff {
				t.Fatalf("at %#x: record %#x, and %+v", n, be32(*q.CQ.record(recordConsumed)), r)
			}
		}
	}
}

func TestArmSequenceWraps(t *testing.T) {
	uar := testutil.Mapped(t, 4096)
	q := NewCQ(queueMemory(t, 8, CQESize), mem.Addr(uar))
	q.Number, q.consumed, q.events = 0x123, 0xff000005, math.MaxUint32-7
	for i := range uint32(16) {
		q.arm()
		q.events++
		want := i%4<<28 | 5
		if bell := binary.BigEndian.Uint64(uar[uarArm:]); be32(*q.record(recordArm)) != want || bell != uint64(want)<<32|0x123 {
			t.Fatalf("event %d: record %#x, doorbell %#x", i, be32(*q.record(recordArm)), bell)
		}
	}
}
