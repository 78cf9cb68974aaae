package header

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/mem"
)

// Fill posts a frame for each payload, until the ring is full or a payload is
// longer than most, and returns how many it posted.
func (t *Template) Fill(r *backend.SendRing, payloads [][]byte, most int) (posted int) {
	payloads = payloads[:min(len(payloads), r.Free())]
	for posted < len(payloads) && len(payloads[posted]) <= most {
		first := r.Addr(r.Posted)
		n, used := t.Write(r.Next(), payloads[posted], r.Offloads)
		r.Post(n, used)
		posted++
		// With offloaded checksums, a payload of the same length has the same headers.
		if slot := int(r.Slot(r.Posted)); used != backend.NoOffload && slot != 0 {
			frames := r.Frames[slot:]
			rest := payloads[posted:min(len(payloads), posted+len(frames))]
			repeated := repeat(first, r.Stride, t.Size(), n-t.Size(), rest)
			backend.Repeat(frames[:repeated], backend.Outgoing{Len: uint32(n), Offload: used})
			r.Posted += uint32(repeated)
			posted += repeated
		}
	}
	return posted
}

// repeatInGo gives the frames after first its headers and the next payloads, for as
// long as those are of one length, and returns how many it made.
func repeatInGo(first, stride uintptr, headerSize, length int, payloads [][]byte) int {
	head, frame := mem.Slice[byte](first, headerSize), first
	for i, payload := range payloads {
		if len(payload) != length {
			return i
		}
		frame += stride
		copy(mem.Slice[byte](frame, headerSize), head)
		copy(mem.Slice[byte](frame+uintptr(headerSize), length), payload)
	}
	return len(payloads)
}
