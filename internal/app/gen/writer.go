package gen

import (
	"encoding/binary"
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

// A head is the finished headers of one stream's packets of one size. A packet's
// payload is its stamp and then zeros.
type head struct {
	header.Fixed
	stream  uint32
	port    uint16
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
	spec.Tunnel.Overlay.SrcPort = port // so that a card that hashes only the outer headers spreads the flows
	t.Set(&spec)
	w.payloadAt = t.Size()
	for _, size := range w.sizes {
		w.heads = append(w.heads, head{Fixed: t.Fix(size, w.offloads), stream: id, port: port, stamped: size >= stamp.Size})
	}
}

func (w *writer) advance(c cursor) cursor {
	c.inPattern++
	if c.inPattern == len(w.pattern) {
		c.inPattern = 0
	}
	c.firstHead += len(w.sizes)
	if c.firstHead == len(w.heads) {
		c.firstHead = 0
		c.sequence++
	}
	return c
}

func (w *writer) headAt(c cursor) *head { return &w.heads[c.firstHead+w.pattern[c.inPattern]] }

// fill builds a packet in a frame that only this writer has written to, so that
// all after the stamp is still zero.
func (h *head) fill(frame []byte, payloadAt int, sequence uint64, unixNano int64) {
	h.Put(frame)
	if !h.stamped {
		return
	}
	tail := (*[2 + stamp.Size]byte)(frame[payloadAt-2:])
	words := stamp.Stamp{Stream: h.stream, Sequence: sequence, Time: unixNano}.Words()
	words.Put((*[stamp.Size]byte)(tail[2:]))
	if h.Frame.Offload == sendring.NoOffload {
		binary.BigEndian.PutUint16(tail[:], h.Checksum(words.First, words.Second, words.Last))
	}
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
		r.Frames[r.Slot(at)] = h.Frame
		h.fill(mem.Slice[byte](r.Addr(at), r.Room), w.payloadAt, c.sequence, unixNano)
		c = w.advance(c)
	}
	w.next = c
	r.Posted = end
	return n
}

// toKernel leaves errors to the sender, which counts them.
func (w *writer) toKernel(s *send.Sender, n int, unixNano int64) {
	for range n {
		h := w.headAt(w.next)
		h.fill(w.scratch, w.payloadAt, w.next.sequence, unixNano)
		switch tunnel := &w.spec.Tunnel; {
		case tunnel.OverUDP():
			port, wrapped := tunnel.Overlay.DstPort, w.scratch[tunnelAt(tunnel):h.Frame.Len]
			_ = s.Send(netip.AddrPortFrom(tunnel.Local, port), netip.AddrPortFrom(tunnel.Remote, port), [][]byte{wrapped})
		case tunnel.Remote.IsValid():
			_ = s.SendGRE(tunnel.Local, tunnel.Remote, w.scratch[tunnelAt(tunnel):h.Frame.Len])
		default:
			_ = s.Send(netip.AddrPortFrom(w.spec.Src.Addr(), h.port), w.spec.Dst, [][]byte{w.scratch[w.payloadAt:h.Frame.Len]})
		}
		w.next = w.advance(w.next)
	}
}

// pack lets a ring that can do so keep small frames close together.
func (w *writer) pack(r *sendring.Ring) {
	if p, ok := r.Transmitter.(interface{ Pack(longest int) }); ok {
		p.Pack(max(w.payloadAt+slices.Max(w.sizes), header.FixedRoom))
	}
}
