package gen

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/gen/stamp"
	"github.com/millrace-io/millrace/internal/header"
	"github.com/millrace-io/millrace/internal/mem"
	"github.com/millrace-io/millrace/internal/send"
)

// batchSize is the most packets made between two polls.
const batchSize = 128

// A stream is one flow. It has sequence numbers of its own, because only the
// order within a flow survives RSS.
type stream struct {
	headers header.Template
	src     netip.AddrPort
	id      uint32
}

// A writer makes one tile's packets, going round its streams and the sizes.
type writer struct {
	spec    header.Spec
	streams []stream
	sizes   []int
	scratch []byte // a frame for the kernel's sockets; nil if there is a ring

	at     cursor
	atSize int
}

// A cursor is the next packet: each round of the streams has one sequence number.
type cursor struct {
	stream   int
	sequence uint64
}

func (c cursor) next(streams int) cursor {
	if c.stream++; c.stream == streams {
		return cursor{0, c.sequence + 1}
	}
	return c
}

func (w *writer) addStream(id uint32, port uint16) {
	spec := w.spec
	spec.Src = netip.AddrPortFrom(spec.Src.Addr(), port)
	w.streams = append(w.streams, stream{src: spec.Src, id: id})
	w.streams[len(w.streams)-1].headers.Set(&spec)
}

func (w *writer) nextSize() int {
	size := w.sizes[w.atSize]
	if w.atSize++; w.atSize == len(w.sizes) {
		w.atSize = 0
	}
	return size
}

// write queues up to n packets, and returns how many there was room for.
func (w *writer) write(s *send.Sender, n int, unixNano int64) int {
	if w.scratch != nil {
		w.toKernel(s, n, unixNano)
		return n
	}
	if r := s.Ring(); r != nil {
		return w.toRing(r, n, unixNano)
	}
	return 0 // the device is lost, and may come back
}

// toRing builds payloads in place. Nothing else writes to the ring's frames, so
// what follows a stamp is still zero, and is never copied. The stamps go first,
// since reading one back at once would stall the processor.
func (w *writer) toRing(r *backend.SendRing, n int, unixNano int64) int {
	n = min(n, len(r.Frames)-int(r.Posted-r.Done))
	streams, payloadAt := w.streams, w.streams[0].headers.Size()
	at := w.at
	for i := range uint32(n) {
		stamp.Stamp{Stream: streams[at.stream].id, Sequence: at.sequence, Time: unixNano}.Put(mem.At[[stamp.Size]byte](r.Addr(r.Posted+i) + uintptr(payloadAt)))
		at = at.next(len(streams))
	}
	for range n {
		frame := r.Next()
		r.Post(streams[w.at.stream].headers.Write(frame, frame[payloadAt:][:w.nextSize()], r.Offloads))
		w.at = w.at.next(len(streams))
	}
	return n
}

// toKernel leaves errors to the sender, which counts them.
func (w *writer) toKernel(s *send.Sender, n int, unixNano int64) {
	for range n {
		st, tunnel := &w.streams[w.at.stream], &w.spec.Tunnel
		payload := w.scratch[st.headers.Size():][:w.nextSize()]
		stamp.Stamp{Stream: st.id, Sequence: w.at.sequence, Time: unixNano}.Put((*[stamp.Size]byte)(payload[:stamp.Size]))
		if tunnel.Remote.IsValid() {
			size, _ := st.headers.Write(w.scratch, payload, backend.NoOffload)
			_ = s.SendGRE(tunnel.Local, tunnel.Remote, w.scratch[greAt(tunnel):size])
		} else {
			_ = s.Send(st.src, w.spec.Dst, payload)
		}
		w.at = w.at.next(len(w.streams))
	}
}
