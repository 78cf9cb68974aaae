package shm

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

const (
	cookie = 0x3e31f20
	// MaxLog2Size bounds rings, so that 16-bit indexes stay unambiguous.
	MaxLog2Size = 14

	flagNoInterrupt = 1 // in a ring's flags: its receiver polls
	// FlagNext says that a frame goes on in the next descriptor's buffer.
	FlagNext = 1
)

// A Descriptor names a buffer. The client sets Length to its room, and the sender
// to the size of what it holds.
type Descriptor struct {
	Flags, Region            uint16
	Length, Offset, Metadata uint32
}

// A ringHeader's 16-bit fields are in words, which Go can access atomically.
type ringHeader struct {
	cookie       uint32
	flagsAndHead atomic.Uint32
	_            [56]byte
	tail         atomic.Uint32
	_            [60]byte
}

const headerSize, descriptorSize = 128, 16

// A Ring lies in the client's memory. The client advances its head, and the server
// its tail. Toward the client, the head offers empty buffers and the tail announces
// frames. Toward the server, the head announces frames and the tail frees them.
type Ring struct {
	header      *ringHeader
	descriptors []Descriptor
	// Interrupt is the event descriptor that wakes the ring's receiver.
	Interrupt int
}

// RingBytes returns the memory that a ring takes.
func RingBytes(size int) int { return headerSize + size*descriptorSize }

func ringAt(memory []byte, size, interrupt int) Ring {
	return Ring{mem.At[ringHeader](mem.Addr(memory)), mem.Cast[Descriptor](memory[headerSize:RingBytes(size)]), interrupt}
}

// NewRing starts a ring in zeroed memory.
func NewRing(memory []byte, size, interrupt int) Ring {
	r := ringAt(memory, size, interrupt)
	r.header.cookie = cookie
	return r
}

// Size returns the number of descriptors.
func (r *Ring) Size() int { return len(r.descriptors) }

// Slot returns the place in the ring of an index.
func (r *Ring) Slot(index uint16) int { return int(index) & (len(r.descriptors) - 1) }

// At returns the descriptor of an index. The peer can change it at any time.
func (r *Ring) At(index uint16) *Descriptor { return &r.descriptors[r.Slot(index)] }

// Head and Tail return the indexes.
func (r *Ring) Head() uint16 { return uint16(r.header.flagsAndHead.Load() >> 16) }
func (r *Ring) Tail() uint16 { return uint16(r.header.tail.Load()) }

// SetTail is the server's.
func (r *Ring) SetTail(tail uint16) { r.header.tail.Store(uint32(tail)) }

// SetHead is the client's. The server may be writing the flags beside it.
func (r *Ring) SetHead(head uint16) {
	for {
		old := r.header.flagsAndHead.Load()
		if r.header.flagsAndHead.CompareAndSwap(old, old&0xffff|uint32(head)<<16) {
			return
		}
	}
}

// AskForInterrupts is the receiver's.
func (r *Ring) AskForInterrupts(on bool) {
	if on {
		r.header.flagsAndHead.And(^uint32(flagNoInterrupt))
	} else {
		r.header.flagsAndHead.Or(flagNoInterrupt)
	}
}

// WantsInterrupt tells the sender whether to call Signal after it announces frames.
func (r *Ring) WantsInterrupt() bool { return r.header.flagsAndHead.Load()&flagNoInterrupt == 0 }

var one = [8]byte{1}

// Signal wakes the receiver.
func (r *Ring) Signal() {
	_, _ = unix.Write(r.Interrupt, one[:]) // it fails only if it is readable already
}

// ClearSignals never waits, whatever mode the peer has given the descriptor.
func (r *Ring) ClearSignals() {
	var count [8]byte
	_, _ = unix.Preadv2(r.Interrupt, [][]byte{count[:]}, -1, unix.RWF_NOWAIT) // it fails if there are none
}
