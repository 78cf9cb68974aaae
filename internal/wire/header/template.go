package header

import (
	"cmp"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Offsets in a bare frame: IPv4 with no tag, option or tunnel.
const (
	bareIPAt  = packet.EthernetSize
	bareUDPAt = bareIPAt + packet.IPv4Size
	bareSize  = bareUDPAt + packet.UDPSize
)

const maxSize = packet.EthernetSize + 2*packet.TagSize + packet.IPv6Size +
	max(encapLimitSize+packet.GRESize+2*greFieldSize, packet.UDPSize+packet.OverlaySize+packet.EthernetSize) +
	packet.IPv6Size + packet.UDPSize

// A Template holds prebuilt headers. Any number of goroutines may Write with it.
type Template struct {
	layout layout
	head   [maxSize]byte
}

// Set builds the headers.
func (t *Template) Set(spec *Spec) {
	l, b := &t.layout, t.head[:]
	*l = layout{size: macsSize, offload: sendring.OffloadPlain}
	*(*[6]byte)(b), *(*[6]byte)(b[6:]) = spec.DstMAC, spec.SrcMAC
	for _, tag := range spec.VLANs {
		if tag.TPID != 0 {
			l.putWord(b, uint32(tag.TPID)<<16|uint32(tag.TCI))
		}
	}
	be.PutUint16(b[l.size:], etherType(cmp.Or(spec.Tunnel.Remote, spec.Dst.Addr())))
	l.size += 2
	ttl := cmp.Or(spec.TTL, DefaultTTL)
	if tunnel := &spec.Tunnel; tunnel.Remote.IsValid() {
		l.putWrapping(b, tunnel, cmp.Or(tunnel.TTL, ttl), etherType(spec.Dst.Addr()))
	}
	l.putDatagram(b, spec.Src, spec.Dst, ttl, spec.TOS)
}

func (l *layout) putOuter(b []byte, t *Tunnel, ttl uint8) {
	if !t.sendsEncapLimit() {
		l.outer, l.offload = l.putIP(b, t.Local, t.Remote, packet.ProtoGRE, ttl, t.TOS), sendring.OffloadTunnel
		return
	}
	// A card is not known to find a tunnel behind an extension header.
	l.outer, l.offload = l.putIP(b, t.Local, t.Remote, packet.ProtoDestination, ttl, t.TOS), sendring.NoOffload
	const optionEncapLimit, optionPadN = 4, 1
	l.size += copy(b[l.size:], []byte{packet.ProtoGRE, 0, optionEncapLimit, 1, t.EncapLimit, optionPadN, 1, 0})
}

// Size returns the bytes before the payload.
func (t *Template) Size() int { return t.layout.size }

// Write builds a frame of n bytes, and touches no others. The payload must fit
// in the frame and within the Spec's MaxPayload. It may already be in its
// place, at frame[Size():], but must not otherwise overlap the frame.
func (t *Template) Write(frame, payload []byte, can sendring.Offload) (n int, used sendring.Offload) {
	if t.layout.size != bareSize || can == sendring.NoOffload {
		return t.writeAny(frame, payload, can)
	}
	// Nothing is live across a call here, so nothing is spilled.
	h, length := (*[bareSize]byte)(frame), uint16(packet.UDPSize+len(payload))
	t.putBare(h)
	be.PutUint16(h[bareIPAt+2:], packet.IPv4Size+length)
	be.PutUint32(h[bareUDPAt+4:], uint32(length)<<16|uint32(add(t.layout.pseudoSum, length)))
	n = bareSize + len(payload)
	if body := frame[bareSize:n]; !copyShort(body, payload) {
		return copyLong(body, payload), sendring.OffloadPlain
	}
	return n, sendring.OffloadPlain
}

func (t *Template) writeAny(frame, payload []byte, can sendring.Offload) (n int, used sendring.Offload) {
	l := &t.layout
	if l.size != bareSize {
		copy(frame, t.head[:l.size])
		return l.finish(frame, payload, can)
	}
	h := (*[bareSize]byte)(frame)
	t.putBare(h)
	return finishBare(frame, payload, l.inner.sum, add(l.pseudoSum, l.portSum)), sendring.NoOffload
}

func (t *Template) putBare(h *[bareSize]byte) {
	move16(h[:], t.head[:])
	move16(h[16:], t.head[16:])
	move16(h[bareSize-16:], t.head[bareSize-16:])
}

// finishBare is layout.finish for a bare frame with no offload. Neither sum
// includes a length.
func finishBare(frame, payload []byte, ipSum, udpSum uint16) int {
	h, length := (*[bareSize]byte)(frame), uint16(packet.UDPSize+len(payload))
	be.PutUint16(h[bareIPAt+2:], packet.IPv4Size+length)
	be.PutUint16(h[bareIPAt+10:], ^add(ipSum, packet.IPv4Size+length))
	be.PutUint32(h[bareUDPAt+4:], uint32(length)<<16|uint32(udpChecksum(add(udpSum, length), length, payload)))
	if body := frame[bareSize : bareSize+len(payload)]; !copyShort(body, payload) {
		copy(body, payload)
	}
	return bareSize + len(payload)
}

// move16 compiles to one load and one store; a wider array would call memmove.
func move16(dst, src []byte) { *(*[16]byte)(dst) = [16]byte(src) }

// copyShort saves a call for the payloads of the smallest frames.
func copyShort(dst, src []byte) bool {
	tail := len(src) - 16
	if uint(tail) > 16 {
		return false
	}
	move16(dst, src)
	move16(dst[tail:], src[tail:])
	return true
}

// copyLong returns the size of the bare frame that it completes.
//
//go:noinline
func copyLong(body, payload []byte) int { return bareSize + copy(body, payload) }

// BareSize is the size of a bare frame's headers.
const BareSize = bareSize

// BareOutgoing is the Outgoing of an offloaded bare frame with no payload, as a word.
const BareOutgoing = bareSize | uint64(sendring.OffloadPlain)<<32

// A BareFrame is Write in steps that are small enough to be inlined, for a bare
// template and offloaded checksums. Its real length is that of its buffer.
type BareFrame [bareSize + maxPacket]byte

// PutHeaders writes all but the lengths and the payload.
func (f *BareFrame) PutHeaders(t *Template) {
	*(*[16]byte)(f[:]) = [16]byte(t.head[:])
	*(*[16]byte)(f[16:]) = [16]byte(t.head[16:])
	*(*[8]byte)(f[32:]) = [8]byte(t.head[32:])
}

// PutLengths writes the lengths, and the sum of the pseudo-header.
func (f *BareFrame) PutLengths(t *Template, payloadLen uint32) {
	length := packet.UDPSize + payloadLen
	sum := uint32(t.layout.pseudoSum) + length
	be.PutUint16(f[bareIPAt+2:], uint16(packet.IPv4Size+length))
	be.PutUint16(f[bareUDPAt+4:], uint16(length))
	be.PutUint16(f[bareUDPAt+6:], uint16(sum+sum>>16))
}

// PutShort writes a payload if it can do so without a call.
func (f *BareFrame) PutShort(payload []byte) bool {
	tail := uintptr(len(payload) - 16)
	if tail > 16 {
		return false
	}
	*(*[16]byte)(f[bareSize:]) = *mem.Offset[[16]byte](payload, 0)
	*(*[16]byte)(f[bareSize+tail:]) = *mem.Offset[[16]byte](payload, tail)
	return true
}
