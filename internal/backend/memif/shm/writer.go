package shm

import (
	"errors"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
)

// The errors of writing. After any but ErrFull, the client must be disconnected.
var (
	ErrFull       = errors.New("the ring is full")
	errHead       = errors.New("the client offers more buffers than its ring holds")
	errDescriptor = errors.New("a descriptor names an empty buffer, or memory outside its region")
)

// A Writer fills a ring toward the client. Its methods need [Guard]. It keeps its
// own copy of every index, and reads each descriptor once before it checks it.
type Writer struct {
	Ring
	server     *Server
	head, next uint16
}

// Refresh learns of the buffers that the client has offered.
func (w *Writer) Refresh() error {
	head := w.Head()
	if int(head-w.next) > w.Size() {
		return errHead
	}
	w.head = head
	return nil
}

// Next returns the index of the next descriptor to fill.
func (w *Writer) Next() uint16 { return w.next }

// Returned gives the index up to which the client has offered its buffers again,
// as of Refresh, and so has read them. It is at most a ring's size behind Next.
func (w *Writer) Returned() uint16 { return w.head - uint16(w.Size()) }

// Prefetch starts to fetch the next n buffers, which the client's CPU may hold.
func (w *Writer) Prefetch(n int) {
	var addrs [64]uintptr
	n = min(n, len(addrs), int(w.head-w.next))
	for i := range n {
		addrs[i] = mem.Addr(w.server.Buffer(*w.At(w.next + uint16(i))))
	}
	mmio.Prefetch(addrs[:n])
}

// Put copies a frame into as many buffers as it needs.
func (w *Writer) Put(frame []byte) error {
	if w.next == w.head {
		return ErrFull
	}
	d := w.At(w.next)
	buffer := w.server.Buffer(*d)
	if len(buffer) < len(frame) {
		return w.putChain(frame)
	}
	d.Flags, d.Length = 0, uint32(copy(buffer, frame))
	w.next++
	return nil
}

// putChain first looks for room, since writing a length spoils the one that was offered.
func (w *Writer) putChain(frame []byte) error {
	for index, room := w.next, 0; room < len(frame); index++ {
		if index == w.head {
			return ErrFull
		}
		size := len(w.server.Buffer(*w.At(index)))
		if size == 0 {
			return errDescriptor
		}
		room += size
	}
	index := w.next
	for ; len(frame) > 0; index++ {
		d := w.At(index)
		n := copy(w.server.Buffer(*d), frame)
		if n == 0 || index == w.head { // the client changed them meanwhile
			return errDescriptor
		}
		frame = frame[n:]
		d.Flags, d.Length = 0, uint32(n)
		if len(frame) > 0 {
			d.Flags = FlagNext
		}
	}
	w.next = index
	return nil
}

// Publish announces what was put, and reports whether the client wants a Signal.
func (w *Writer) Publish() (signal bool) {
	w.SetTail(w.next)
	return w.WantsInterrupt()
}
