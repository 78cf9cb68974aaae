package gen

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// batchSize is the most packets made between two polls.
const batchSize = 128

// shortHead holds the headers of plain IPv4, and is copied without a call.
const shortHead = 48

// A head is the finished headers of one stream's packets of one size, as if their
// payload were all zeros. A packet differs from that only by its stamp, so its
// cost does not grow with its size.
type head struct {
	bytes   []byte // padded to shortHead
	frame   sendring.Outgoing
	stream  uint32
	port    uint16
	sum     uint16 // what the UDP checksum is the complement of
	stamped bool
}

// A writer makes one tile's packets, going round its streams and the sizes. A
// stream is one flow. Each has sequence numbers of its own, because only the
// order within a flow survives RSS.
type writer struct {
	spec      header.Spec
	offloads  sendring.Offload
	sizes     []int // each once
	pattern   []int // indexes into sizes
	payloadAt int
	heads     []head // by stream, then by size
	byKernel  bool
	scratch   []byte

	next cursor
}

// A cursor is a place in the rounds. A round of the streams has one sequence number.
type cursor struct {
	firstHead, inPattern int
	sequence             uint64
}

func newWriter(spec header.Spec, sizes []int, offloads sendring.Offload, byKernel bool) writer {
	w := writer{spec: spec, offloads: offloads, byKernel: byKernel, scratch: make([]byte, 2*maxIPPacket)}
	w.sizes = slices.Compact(slices.Sorted(slices.Values(sizes)))
	for _, size := range sizes {
		w.pattern = append(w.pattern, slices.Index(w.sizes, size))
	}
	return w
}

func (w *writer) addStream(id uint32, port uint16) {
	var t header.Template
	spec := w.spec
	spec.Src = netip.AddrPortFrom(spec.Src.Addr(), port)
	t.Set(&spec)
	w.payloadAt = t.Size()
	for _, size := range w.sizes {
		n, used := t.Write(w.scratch, w.scratch[w.payloadAt:][:size], w.offloads)
		w.heads = append(w.heads, head{
			bytes: slices.Clone(w.scratch[:max(w.payloadAt, shortHead)]), frame: sendring.Outgoing{Len: uint32(n), Offload: used},
			stream: id, port: port, sum: ^binary.BigEndian.Uint16(w.scratch[w.payloadAt-2:]), stamped: size >= stamp.Size,
		})
	}
}

func (w *writer) advance(c cursor) cursor {
	if c.inPattern++; c.inPattern == len(w.pattern) {
		c.inPattern = 0
	}
	if c.firstHead += len(w.sizes); c.firstHead == len(w.heads) {
		c.firstHead, c.sequence = 0, c.sequence+1
	}
	return c
}

func (w *writer) headAt(c cursor) *head { return &w.heads[c.firstHead+w.pattern[c.inPattern]] }

// fill builds a packet in a frame that only this writer has written to, so that
// all after the stamp is still zero. A GRE checksum needs no change: a datagram
// and its checksum always have the same sum.
func (h *head) fill(frame []byte, payloadAt int, sequence uint64, unixNano int64) {
	if from := h.bytes; len(from) == shortHead {
		to := (*[shortHead]byte)(frame)
		*(*[16]byte)(to[:]) = [16]byte(from)
		*(*[16]byte)(to[16:]) = [16]byte(from[16:])
		*(*[16]byte)(to[32:]) = [16]byte(from[32:])
	} else {
		copy(frame, from)
	}
	if !h.stamped {
		return
	}
	tail := (*[2 + stamp.Size]byte)(frame[payloadAt-2:])
	words := stamp.Stamp{Stream: h.stream, Sequence: sequence, Time: unixNano}.Words()
	words.Put((*[stamp.Size]byte)(tail[2:]))
	if h.frame.Offload == sendring.NoOffload {
		binary.BigEndian.PutUint16(tail[:], checksum(h.sum, words))
	}
}

// checksum works from registers: reading the stamp back would stall the processor.
func checksum(headers uint16, w stamp.Words) uint16 {
	sum, carry := bits.Add64(w.First, w.Second, 0)
	sum = sum>>32 + sum&0xffffffff + carry + uint64(w.Last) + uint64(headers)
	half := uint32((sum + bits.RotateLeft64(sum, 32)) >> 32)
	if field := ^uint16((half + bits.RotateLeft32(half, 16)) >> 16); field != 0 {
		return field
	}
	return 0xffff // 0 means that there is none
}

// write queues up to n packets, and returns how many there was room for.
func (w *writer) write(s *send.Sender, n int, unixNano int64) int {
	if w.byKernel {
		w.toKernel(s, n, unixNano)
		return n
	}
	if r := s.Ring(); r != nil {
		return w.toRing(r, n, unixNano)
	}
	return 0 // the device is lost, and may come back
}

func (w *writer) toRing(r *sendring.Ring, n int, unixNano int64) int {
	n = min(n, len(r.Frames)-int(r.Posted-r.Done))
	c, end := w.next, r.Posted+uint32(n)
	for at := r.Posted; at != end; at++ {
		h := w.headAt(c)
		r.Frames[r.Slot(at)] = h.frame
		h.fill(mem.Slice[byte](r.Addr(at), r.Room), w.payloadAt, c.sequence, unixNano)
		c = w.advance(c)
	}
	w.next, r.Posted = c, end
	return n
}

// toKernel leaves errors to the sender, which counts them.
func (w *writer) toKernel(s *send.Sender, n int, unixNano int64) {
	for range n {
		h := w.headAt(w.next)
		h.fill(w.scratch, w.payloadAt, w.next.sequence, unixNano)
		if tunnel := &w.spec.Tunnel; tunnel.Remote.IsValid() {
			_ = s.SendGRE(tunnel.Local, tunnel.Remote, w.scratch[greAt(tunnel):h.frame.Len])
		} else {
			_ = s.Send(netip.AddrPortFrom(w.spec.Src.Addr(), h.port), w.spec.Dst, [][]byte{w.scratch[w.payloadAt:h.frame.Len]})
		}
		w.next = w.advance(w.next)
	}
}

// pack lets a ring that can do so keep small frames close together.
func (w *writer) pack(r *sendring.Ring) {
	if p, ok := r.Transmitter.(interface{ Pack(longest int) }); ok {
		p.Pack(max(w.payloadAt+slices.Max(w.sizes), shortHead))
	}
}
