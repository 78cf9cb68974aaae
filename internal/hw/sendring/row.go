package sendring

import "github.com/millrace-io/millrace/internal/hw/mem"

// A Row posts frames one at a time in few instructions. It spans the slots that
// were free when it was made, up to the ring's end.
type Row struct {
	ring *Ring
	// Where a frame's Outgoing and buffer would be listed if its number were 0.
	frames, buffers uintptr
}

// wordSize is that of an Outgoing, and of an element of Buffers.
const wordSize = 8

// Row charges an account, and returns a Row that holds until another is charged or made.
func (r *Ring) Row(a *Account) Row {
	r.Charge(a)
	slot := r.Slot(r.Posted)
	r.rowEnd = r.Posted + uint32(min(r.Free(), len(r.Frames)-int(slot)))
	lap := uintptr(r.Posted-slot) * wordSize
	return Row{r, mem.Addr(r.Frames) - lap, mem.Addr(r.Buffers) - lap}
}

// Holds reports whether the row has a slot left.
func (w *Row) Holds() bool { return int32(w.ring.rowEnd-w.ring.Posted) > 0 }

// Post takes an Outgoing as a word, and returns the buffer for the caller to fill.
func (w *Row) Post(described uint64) uintptr {
	at := uintptr(w.ring.Posted) * wordSize
	w.ring.Posted++
	*mem.At[uint64](w.frames + at) = described
	return *mem.At[uintptr](w.buffers + at)
}
