package sendring

import "github.com/millrace-io/millrace/internal/hw/mem"

// An Exchanger is a receive queue whose frames a Ring can send without a copy.
//
// The send slot takes the received frame, and the receive queue takes the slot's
// free buffer in its stead. So the queue is refilled at once, however long sending
// takes, and a buffer moves again only after the device has completed its slot.
type Exchanger interface {
	// Exchange posts frames of the present burst, which Describe has described.
	// It copies any that it cannot give away.
	Exchange(r *Ring, received []uintptr)
}

// Describe says what the ith frame of the next Exchange or PostCopies holds.
func (r *Ring) Describe(i int, o Outgoing) { r.Frames[r.Slot(r.Posted+uint32(i))] = o }

// PostCopies is Exchange for frames that must stay where they are.
func (r *Ring) PostCopies(received []uintptr) {
	for _, frame := range received {
		o := r.Frames[r.Slot(r.Posted)]
		r.Post(copy(r.Next(), mem.Slice[byte](frame+uintptr(o.Offset), int(o.Len))), o.Offload)
	}
}
