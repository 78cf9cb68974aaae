package header

import (
	"math/bits"
	"slices"

	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// FixedRoom is the least that Fixed.Put writes. It holds the headers of plain
// IPv4, and is copied without a call.
const FixedRoom = 48

// A Fixed is the finished headers of datagrams of one size whose payload is all
// zeros, or nearly. The cost of such a frame does not grow with its size.
type Fixed struct {
	Frame sendring.Outgoing
	sum   uint16 // what the UDP checksum is the complement of
	bytes []byte // padded to FixedRoom
}

// Fix finishes the headers for a payload of that many zeros.
func (t *Template) Fix(payloadLen int, can sendring.Offload) Fixed {
	frame := make([]byte, max(t.Size()+payloadLen, FixedRoom))
	n, used := t.Write(frame, frame[t.Size():][:payloadLen], can)
	return Fixed{
		Frame: sendring.Outgoing{Len: uint32(n), Offload: used},
		sum:   ^be.Uint16(frame[t.Size()-2:]),
		bytes: slices.Clone(frame[:max(t.Size(), FixedRoom)]),
	}
}

// Put writes the headers, and zeros up to FixedRoom.
func (f *Fixed) Put(frame []byte) {
	from := f.bytes
	if len(from) != FixedRoom {
		copy(frame, from)
		return
	}
	to := (*[FixedRoom]byte)(frame)
	*(*[16]byte)(to[:]) = [16]byte(from)
	*(*[16]byte)(to[16:]) = [16]byte(from[16:])
	*(*[16]byte)(to[32:]) = [16]byte(from[32:])
}

// Checksum returns the UDP checksum for a frame with no offload whose payload
// begins with these big-endian words. It works from registers, since reading them
// back would stall the processor. A GRE checksum needs no change: a datagram and
// its checksum always have the same sum.
func (f *Fixed) Checksum(first, second uint64, third uint16) uint16 {
	sum, carry := bits.Add64(first, second, 0)
	sum = sum>>32 + sum&0xffffffff + carry + uint64(third) + uint64(f.sum)
	half := uint32((sum + bits.RotateLeft64(sum, 32)) >> 32)
	return checksumField(uint16((half + bits.RotateLeft32(half, 16)) >> 16))
}
