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
			rest := payloads[posted:min(len(payloads), posted+len(r.Frames)-slot)]
			repeated := repeat(first, r.Stride, t.Size(), r.Frames[slot-1:], rest)
			r.Posted += uint32(repeated)
			posted += repeated
		}
	}
	return posted
}

// repeatInGo gives the frames after first, which frames[0] describes, its headers
// and the next payloads, for as long as those are of its length. It returns how
// many it made.
func repeatInGo(first, stride uintptr, headerSize int, frames []backend.Outgoing, payloads [][]byte) int {
	head, frame, length := mem.Slice[byte](first, headerSize), first, int(frames[0].Len)-headerSize
	for i, payload := range payloads {
		if len(payload) != length {
			return i
		}
		frame += stride
		if headerSize == bareSize { // three moves, whose last six bytes the payload replaces
			to, from := mem.At[[3][16]byte](frame), mem.At[[3][16]byte](first)
			to[0] = from[0]
			to[1] = from[1]
			to[2] = from[2]
		} else {
			copy(mem.Slice[byte](frame, headerSize), head)
		}
		if body := mem.At[[1 << 17]byte](frame + uintptr(headerSize))[:len(payload)]; !copyShort(body, payload) {
			copy(body, payload)
		}
		frames[i+1] = frames[0]
	}
	return len(payloads)
}
