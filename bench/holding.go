package main

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/tile"
)

// keeping and copying are the two ways to have a payload outlive its batch, as
// one that is sent on must.

func keeping(r *receiver) tile.Handler {
	var kept [backend.BurstSize]tile.Kept
	return func(b *tile.Batch) {
		r.handle(b)
		packets := b.Packets()
		for i := range packets {
			var ok bool
			if kept[i], ok = b.Keep(&packets[i]); ok {
				r.digest++
			}
		}
		tile.Release(kept[:len(packets)]...)
	}
}

func copying(r *receiver) tile.Handler {
	frames, next := mem.Addr(r.cardMemory.frames(sendRingSize).Bytes), 0
	return func(b *tile.Batch) {
		r.handle(b)
		packets := b.Packets()
		for i := range packets {
			copy(mem.Slice[byte](frames+uintptr(next%sendRingSize*frameStride), frameRoom), packets[i].Payload())
			next++
			r.digest++
		}
	}
}
