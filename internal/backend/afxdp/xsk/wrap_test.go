package xsk

import (
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// These tests play the kernel, whose own indexes always start at 0.

const handSize, nearWrap = 8, 1<<32 - 2*handSize

func handRing[T any]() ring[T] {
	producer, consumer := uint32(nearWrap), uint32(nearWrap)
	return ring[T]{&producer, &consumer, new(uint32), make([]T, handSize)}
}

func TestReceiveIndexesWrap(t *testing.T) {
	region, err := mem.Map(mem.System{}, (handSize+1)*smallChunk)
	if err != nil {
		t.Fatal(err)
	}
	pool := mem.NewPool(region, smallChunk, handSize, 1)
	defer pool.Close()
	q := &RX{rx: handRing[unix.XDPDesc](), fill: handRing[uint64](), consumed: nearWrap, base: pool.Frame(0), chunk: smallChunk, pool: pool}
	q.stock(handSize)
	q.filled, *q.fill.producer = nearWrap+handSize, nearWrap+handSize
	rules := new(atomic.Pointer[classify.Table])
	rules.Store(classify.New([]classify.Entry{{Rule: flow.MustParse("udp:9000")}}))
	for round := range byte(12) {
		for i := range byte(3) {
			addr := *q.fill.at(*q.fill.consumer) + headroom
			size := copy(region.Bytes[addr:], testframe.Spec{Payload: []byte{round, i}}.Build())
			*q.rx.at(*q.rx.producer) = unix.XDPDesc{Addr: addr, Len: uint32(size)}
			*q.fill.consumer++
			*q.rx.producer++
		}
		b := &backend.Burst{Rules: rules, Drops: new(drop.Counts)}
		if waiting, _ := q.Fill(); waiting != 3 || q.Poll(b) != 3 || b.N != 3 {
			t.Fatalf("at %#x: %d waiting, and %d taken", *q.rx.producer, waiting, b.N)
		}
		for i, d := range b.Descs[:b.N] {
			if payload := d.Bytes()[d.PayloadAt:][:d.PayloadLen]; !slices.Equal(payload, []byte{round, byte(i)}) {
				t.Fatalf("packet %d of round %d is %v", i, round, payload)
			}
		}
		held := backend.Held{Desc: b.Descs[2]}
		kept := q.Keep(&held)
		q.Recycle()
		frames := slices.Compact(slices.Sorted(slices.Values(q.fill.entries)))
		if !kept || len(frames) != handSize || slices.Contains(frames, uint64(held.Desc.Frame-q.base-headroom)) ||
			*q.rx.consumer != *q.rx.producer || *q.fill.producer-*q.fill.consumer != handSize {
			t.Fatalf("at %#x: kept %v, consumed to %#x, filled to %#x with %x", *q.rx.producer, kept, *q.rx.consumer, *q.fill.producer, frames)
		}
		pool.Release(1, func(int) mem.Ticket { return held.Ticket })
	}
}

func TestSendIndexesWrap(t *testing.T) {
	r := &sendring.Ring{Stride: smallChunk, Frames: make([]sendring.Outgoing, handSize), Posted: nearWrap, Flushed: nearWrap, Done: nearWrap}
	q := &tx{descs: handRing[unix.XDPDesc](), completed: handRing[uint64](), ring: r, zeroCopy: true}
	r.Attach(q)
	for sent := uint64(0); sent < 36; {
		for i := range 3 {
			r.Post(60+i, sendring.NoOffload)
		}
		q.Flush()
		for i := range uint32(3) {
			n := *q.descs.consumer
			if q.Reap(); r.Sent != sent || q.waiting() != 3-i || *q.descs.at(n) != (unix.XDPDesc{Addr: uint64(n % handSize * smallChunk), Len: 60 + i}) {
				t.Fatalf("at %#x: %d sent, %d waiting, and next is %+v", n, r.Sent, q.waiting(), *q.descs.at(n))
			}
			*q.descs.consumer++
			*q.completed.producer++
			sent++
		}
		if q.Reap(); r.Sent != sent || r.Failed != 0 || r.Free() != handSize || *q.completed.consumer != *q.descs.producer {
			t.Fatalf("after %d: %+v", sent, r)
		}
	}
}
