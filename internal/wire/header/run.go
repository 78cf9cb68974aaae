package header

import (
	"math/bits"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// This file has the short ways to answer or forward many IPv4 packets, for a device
// that writes the checksums. Their loops make no call, and work on words as they
// lie in memory: a ones' complement sum is the same in either byte order.

// MaxRun is the most packets in a Run, and the bits in a selection.
const MaxRun = 64

// A Run is some of a batch's packets on their way to a ring.
type Run struct {
	Descs []packet.Desc
	// Left has bit i set until Descs[i] has been dealt with.
	Left uint64
	// Received has the frames of the packets that the last call rewrote and spent.
	Received [MaxRun]uintptr
}

// descAt is Descs[i] for the lowest bit i of left, without a bounds check.
func descAt(descs *packet.Desc, left uint64) *packet.Desc {
	return &mem.As[*[MaxRun]packet.Desc](&descs)[bits.TrailingZeros64(left)%MaxRun]
}

// slotsFor returns the descriptions of the next free slots, up to the ring's end.
func slotsFor(r *sendring.Ring) []uint64 {
	slots := r.Frames[r.Slot(r.Posted):]
	return mem.Cast[uint64](slots[:min(len(slots), r.Free(), MaxRun)])
}

// bareFrame is the Outgoing of a bare frame with no payload, as a word.
const bareFrame = bareSize | uint64(sendring.OffloadPlain)<<32

// startsOrdinary reports whether an IPv4 address with this first byte is unicast.
func startsOrdinary(first uint8) bool { return first-1 < 223 }

// fold adds the halves of a sum of at most 34 bits, down to 16.
func fold(sum uint64) uint64 {
	half := uint32(sum) + uint32(sum>>32)
	if half < uint32(sum>>32) {
		half++
	}
	return uint64((half + bits.RotateLeft32(half, 16)) >> 16)
}

// ReplyInPlace does as Scratch.ReplyInPlace for the next packets, for as long as
// they are bare and ordinary. It describes and spends them, and returns how many.
func (run *Run) ReplyInPlace(r *sendring.Ring, own *Own) (n int) {
	if r.Offloads == sendring.NoOffload {
		return 0
	}
	most := min(min(own.MTU, maxPacket)+bareIPAt, r.Room) - bareSize
	slots, descs, left := slotsFor(r), &run.Descs[0], run.Left
	for ; n < len(slots) && left != 0; n++ {
		d := descAt(descs, left)
		size := uint64(d.PayloadLen)
		if d.UDPAt != bareUDPAt || d.Flags&(packet.ViaKernel|packet.Kept) != 0 || int(size) > most {
			break
		}
		h := mem.At[[bareSize]byte](d.Frame) // no other headers are as short
		to, from := le.Uint64(h[:]), le.Uint64(h[6:])
		addresses, ports := le.Uint64(h[bareIPAt+12:]), le.Uint32(h[bareUDPAt:])
		if (to|from)&groupBit != 0 || !startsOrdinary(uint8(addresses)) || !startsOrdinary(uint8(addresses>>32)) || uint16(ports) == 0 {
			break
		}
		run.Received[n%MaxRun] = d.Frame
		slots[n] = bareFrame + size
		left &= left - 1
		Spend(d)

		// Each store overwrites the excess of the one before.
		le.PutUint64(h[:], from)
		le.PutUint64(h[6:], to)
		be.PutUint64(h[macsSize:], packet.TypeIPv4<<48|0x4500<<32|(packet.IPv4Size+packet.UDPSize+size)<<16)
		le.PutUint64(h[bareIPAt+6:], dontFragment>>8|DefaultTTL<<16|packet.ProtoUDP<<24)
		le.PutUint64(h[bareIPAt+12:], bits.RotateLeft64(addresses, 32))
		length := uint64(bits.ReverseBytes16(uint16(packet.UDPSize + size)))
		sum := fold(addresses>>32 + uint64(uint32(addresses)) + length + packet.ProtoUDP<<8)
		le.PutUint64(h[bareUDPAt:], uint64(bits.RotateLeft32(ports, 16))|length<<32|sum<<48)
	}
	run.Left = left
	return n
}

// A Forwarder is a template, with what forwarding by it needs.
type Forwarder struct {
	Template
	Keep       Keep
	MaxPayload int
	NextID     uint16 // of IPv4 packets that may be fragmented

	// These serve a bare template. The words leave out what differs by packet,
	// and the masks pick what is kept of a received packet.
	words                         [4]uint64 // from the IP header on
	addressMask, portMask, idMask uint32
	tosMask                       uint32
	sum                           uint64 // of the pseudo-header, without the source and length
}

// Set builds the headers. Keep must have been set.
func (f *Forwarder) Set(spec *Spec) {
	f.Template.Set(spec)
	ip := f.head[bareIPAt:]
	f.words = [4]uint64{le.Uint64(ip), uint64(le.Uint32(ip[8:])), le.Uint64(ip[12:]), uint64(le.Uint32(ip[packet.IPv4Size:]))}
	f.sum = uint64(le.Uint32(ip[16:])) + packet.ProtoUDP<<8
	if f.Keep&KeepSource != 0 {
		f.addressMask = 0xffffffff
		f.portMask = 0xffff
		f.words[2] &^= uint64(f.addressMask)
		f.words[3] &^= uint64(f.portMask)
	}
	if f.Keep&KeepDSCP != 0 {
		f.tosMask = dscpMask << 8
		f.words[0] &^= 0xff << 8
	}
	if f.Keep&MayFragment != 0 {
		f.idMask = 0xffff
		f.words[0] &= 0xffffffff
	}
}

// Forward does as Template.Forward for the next packets, for as long as they are
// IPv4 and fit, and returns how many. In place it describes and spends them.
// Otherwise it posts them.
func (run *Run) Forward(r *sendring.Ring, f *Forwarder, inPlace bool) (n int) {
	if r.Offloads == sendring.NoOffload || f.layout.size != bareSize {
		return 0
	}
	selected := run.Left
	slots, descs, left := slotsFor(r), &run.Descs[0], run.Left
	buffers := r.Buffers[r.Slot(r.Posted):][:len(slots)]
	for ; n < len(slots) && left != 0; n++ {
		d := descAt(descs, left)
		size, ip, udp := uint64(d.PayloadLen), d.Frame+uintptr(d.IPAt), d.Frame+uintptr(d.UDPAt)
		if d.UDPAt-d.IPAt != packet.IPv4Size || int(size) > f.MaxPayload || !startsOrdinary(*mem.At[uint8](ip + 12)) {
			break
		}
		frame, described := buffers[n], bareFrame+size
		if inPlace {
			offset := uint64(d.PayloadAt) - bareSize
			if d.Flags&(packet.ViaKernel|packet.Kept) != 0 || offset > maxHead-bareSize {
				break
			}
			run.Received[n%MaxRun] = d.Frame
			frame = d.Frame + uintptr(offset)
			described |= offset << 48
			Spend(d)
		}
		slots[n] = described
		left &= left - 1

		// All is read before anything is written, as the headers may overlap.
		h := mem.At[[bareSize]byte](frame)
		first := f.words[0] | uint64(*mem.At[uint32](ip)&f.tosMask|bits.ReverseBytes32(uint32(size)+packet.IPv4Size+packet.UDPSize))
		addresses := f.words[2] | uint64(*mem.At[uint32](ip + 12)&f.addressMask)
		ports := f.words[3] | uint64(*mem.At[uint32](udp)&f.portMask)
		length := uint64(bits.ReverseBytes16(uint16(packet.UDPSize + size)))
		move16(h[:], f.head[:])
		le.PutUint64(h[bareIPAt:], first|uint64(bits.ReverseBytes16((f.NextID+uint16(n))&uint16(f.idMask)))<<32)
		le.PutUint32(h[bareIPAt+8:], uint32(f.words[1]))
		le.PutUint64(h[bareIPAt+12:], addresses)
		le.PutUint64(h[bareUDPAt:], ports|length<<32|fold(f.sum+uint64(uint32(addresses))+length)<<48)
	}
	run.Left = left
	f.NextID += uint16(n)
	if !inPlace {
		for _, frame := range buffers[:n] {
			payload := descAt(descs, selected).Payload()
			copy(mem.Slice[byte](frame+bareSize, len(payload)), payload)
			selected &= selected - 1
		}
		r.Posted += uint32(n)
	}
	return n
}
