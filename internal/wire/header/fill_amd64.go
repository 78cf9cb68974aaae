package header

import (
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/hw/simd"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const cacheLine = 64

// A fillPlan tells fillFrames how one template's frames differ.
type fillPlan struct {
	head       *[cacheLine]byte
	size, most int
	// The IP header's length is at lengthAt, and is the payload's plus lengthExtra.
	lengthAt, lengthExtra int
	pseudoSum             uint64 // for no payload
	described             uint64 // the Outgoing for no payload
}

// fillVector does what it can of Fill, for payloads that the ring has room for.
// It serves headers that fit a cache line, with no tunnel and offloaded checksums.
func (t *Template) fillVector(r *sendring.Ring, payloads [][]byte, most int) (posted int) {
	l := &t.layout
	if !simd.AVX2 || l.size > cacheLine || l.offload != sendring.OffloadPlain || r.Offloads == sendring.NoOffload || r.Room < cacheLine {
		return 0
	}
	plan := fillPlan{
		head: (*[cacheLine]byte)(t.head[:]), size: l.size, most: most,
		lengthAt: l.inner.at + 4, lengthExtra: packet.UDPSize,
		pseudoSum: uint64(add(l.pseudoSum, packet.UDPSize)),
		described: uint64(l.size) | uint64(sendring.OffloadPlain)<<32,
	}
	if l.inner.version == 4 {
		plan.lengthAt = l.inner.at + 2
		plan.lengthExtra += packet.IPv4Size
	}
	for posted < len(payloads) {
		slot := int(r.Slot(r.Posted))
		part := payloads[posted:min(len(payloads), posted+len(r.Frames)-slot)]
		n := fillFrames(&plan, &r.Buffers[slot], &r.Frames[slot], part)
		r.Posted += uint32(n)
		posted += n
		if n < len(part) {
			break
		}
	}
	return posted
}

// fillFrames builds a frame in each buffer until a payload is too long, and
// returns how many it built. It reads nothing beyond a payload.
//
//go:noescape
func fillFrames(plan *fillPlan, buffers *uintptr, frames *sendring.Outgoing, payloads [][]byte) int
