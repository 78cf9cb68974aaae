package xsk

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// When the receive ring fills in the middle of a zero-copy frame, older kernels
// (xsk_rcv_zc) leave its first buffers there, each marked as continued. The next
// frame, if any, follows them with no boundary. The kernel has counted the loss
// in rx_ring_full, so it is not counted again here.

// maxTrailer allows for padding, a frame check sequence and a tap's time stamp.
const maxTrailer = 64

// continues reports whether the nth buffer of the burst is marked as not its frame's last.
func (q *RX) continues(n uint32) bool {
	return q.rx.at(q.consumed+n).Options&unix.XDP_PKT_CONTD != 0
}

// skipAbandoned takes the buffers of frames that the kernel left unfinished, and
// reports whether a whole frame is next among those that are ready.
func (q *RX) skipAbandoned(ready uint32) bool {
	last := q.taken
	for last < ready && q.continues(last) {
		last++
	}
	first := ready // the kernel announces a whole frame at once, so no more will come
	if last < ready {
		first = q.firstBuffer(last)
	}
	for q.taken < first {
		q.next()
	}
	return first < ready
}

// firstBuffer finds the start of the frame that ends with a buffer: the earliest
// one whose headers state the length that follows. If none does, the whole
// chain is one damaged frame, which the parser will count.
func (q *RX) firstBuffer(last uint32) uint32 {
	size := 0
	for n := q.taken; n <= last; n++ {
		size += int(q.rx.at(q.consumed + n).Len)
	}
	for n := q.taken; n <= last; n++ {
		d := q.rx.at(q.consumed + n)
		stated, ok := statedSize(mem.Slice[byte](q.base+uintptr(d.Addr), int(d.Len)))
		if ok && stated <= size && size <= stated+maxTrailer {
			return n
		}
		size -= int(d.Len)
	}
	return q.taken
}

// statedSize returns a frame's length according to its IP header.
func statedSize(frame []byte) (size int, ok bool) {
	const typeOldQinQ, lengthEnd = 0x9100, 6
	be := binary.BigEndian
	for at := packet.EthernetSize; at+lengthEnd <= len(frame); at += packet.TagSize {
		switch be.Uint16(frame[at-2:]) {
		case packet.TypeIPv4:
			return at + int(be.Uint16(frame[at+2:])), true
		case packet.TypeIPv6:
			return at + packet.IPv6Size + int(be.Uint16(frame[at+4:])), true
		case packet.TypeVLAN, packet.TypeQinQ, typeOldQinQ:
		default:
			return 0, false
		}
	}
	return 0, false
}
