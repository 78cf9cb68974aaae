package memif

import (
	"github.com/millrace-io/millrace/internal/backend/memif/shm"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// A transmitter moves a send ring's frames to a ring of the same size toward the server.
type transmitter struct {
	shared shm.Ring
	ring   *sendring.Ring
	region uint16
	base   uintptr // of the region
}

// Flush implements [sendring.Transmitter].
func (t *transmitter) Flush() {
	r := t.ring
	if r.Flushed == r.Posted {
		return
	}
	for ; r.Flushed != r.Posted; r.Flushed++ {
		frame := r.Frame(r.Flushed)
		*t.shared.At(uint16(r.Flushed)) = shm.Descriptor{Region: t.region, Length: uint32(len(frame)), Offset: uint32(mem.Addr(frame) - t.base)}
	}
	t.shared.SetHead(uint16(r.Flushed))
	if t.shared.WantsInterrupt() {
		t.shared.Signal()
	}
}

// Reap implements [sendring.Transmitter].
func (t *transmitter) Reap() {
	r := t.ring
	if n := uint32(t.shared.Tail() - uint16(r.Done)); n <= r.Flushed-r.Done {
		r.Complete(r.Done + n)
	}
}
