package header

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// Fill posts a frame for each payload, until the ring is full or a payload is
// longer than most, and returns how many it posted.
func (t *Template) Fill(r *sendring.Ring, payloads [][]byte, most int) (posted int) {
	payloads = payloads[:min(len(payloads), r.Free())]
	for posted < len(payloads) && len(payloads[posted]) <= most {
		first, payload := r.Addr(r.Posted), payloads[posted]
		n, used := t.Write(r.Next(), payload, r.Offloads)
		r.Post(n, used)
		posted++
		// With offloaded checksums, a payload of the same length has the same headers.
		alike := used != sendring.NoOffload && posted < len(payloads) && len(payloads[posted]) == len(payload)
		if slot := int(r.Slot(r.Posted)); alike && slot != 0 {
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
func repeatInGo(first, stride uintptr, headerSize int, frames []sendring.Outgoing, payloads [][]byte) int {
	head, frame, length := mem.Slice[byte](first, headerSize), first, int(frames[0].Len)-headerSize
	if headerSize <= 48 && length >= 16 && length <= 32 {
		return repeatSmall(first, stride, uintptr(headerSize), frames, payloads)
	}
	for i, payload := range payloads {
		if len(payload) != length {
			return i
		}
		frame += stride
		if headerSize <= 48 {
			move48(frame, first)
		} else {
			copy(mem.Slice[byte](frame, headerSize), head)
		}
		copy(mem.Slice[byte](frame+uintptr(headerSize), length), payload)
		frames[i+1] = frames[0]
	}
	return len(payloads)
}

// repeatSmall is repeatInGo for sizes that need no call, so that nothing is spilled.
func repeatSmall(frame, stride, headerSize uintptr, frames []sendring.Outgoing, payloads [][]byte) int {
	first, described := frame, mem.Cast[uint64](frames)[:len(payloads)+1]
	description, length := uint64(frames[0].Len)|uint64(frames[0].Offload)<<32, uintptr(frames[0].Len)-headerSize
	for i := range payloads {
		payload := payloads[i]
		if uintptr(len(payload)) != length || len(payload) < 16 {
			return i
		}
		frame += stride
		move48(frame, first)
		*mem.At[[16]byte](frame + headerSize) = [16]byte(payload)
		*mem.At[[16]byte](frame + headerSize + length - 16) = [16]byte(payload[len(payload)-16:])
		described[i+1] = description
	}
	return len(payloads)
}

// move48 copies short headers, and some bytes more that the payload replaces.
func move48(dst, src uintptr) {
	to, from := mem.At[[3][16]byte](dst), mem.At[[3][16]byte](src)
	to[0] = from[0]
	to[1] = from[1]
	to[2] = from[2]
}
