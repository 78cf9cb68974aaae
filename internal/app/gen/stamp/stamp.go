// Package stamp is the generator's payload, and the check of what arrives.
//
//	0      2        6          12      18
//	| "mr" | stream | sequence | time  | zeros ...
//
// All fields are big-endian.
package stamp

import (
	"encoding/binary"
	"time"
)

// Size is the payload of a 60-byte frame.
const Size = 18

const (
	magic  = 'm'<<8 | 'r'
	mask48 = 1<<48 - 1
)

var be = binary.BigEndian

// A Stamp says which packet this is, and when it was made. Only the low 48 bits
// of Sequence and Time are sent.
type Stamp struct {
	Stream   uint32
	Sequence uint64 // from 0
	Time     int64  // in Unix nanoseconds
}

// Words are a stamp's bytes, as big-endian numbers.
type Words struct {
	First, Second uint64
	Last          uint16
}

// Words returns the stamp as it is sent.
func (s Stamp) Words() Words {
	return Words{magic<<48 | uint64(s.Stream)<<16 | s.Sequence>>32&0xffff, s.Sequence<<32 | uint64(s.Time)>>16&0xffffffff, uint16(s.Time)}
}

// Put writes the stamp.
func (w Words) Put(b *[Size]byte) {
	be.PutUint64(b[0:], w.First)
	be.PutUint64(b[8:], w.Second)
	be.PutUint16(b[16:], w.Last)
}

// Parse reads the stamp at the start of a payload, if it has one.
func Parse(payload []byte) (s Stamp, ok bool) {
	if len(payload) < Size || be.Uint16(payload) != magic {
		return s, false
	}
	return Stamp{be.Uint32(payload[2:]), be.Uint64(payload[4:]) & mask48, int64(be.Uint64(payload[10:]) & mask48)}, true
}

// Age returns the time since the stamp was made, modulo 78 hours.
func (s Stamp) Age(unixNano int64) time.Duration { return time.Duration((unixNano - s.Time) & mask48) }
