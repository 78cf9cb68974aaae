package backend

import (
	"math"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// BurstSize is the most packets that one Poll takes.
const BurstSize = 64

// A Burst is the packets of one Poll.
type Burst struct {
	Descs [BurstSize]packet.Desc
	N     int
	Bytes uint64 // of their payloads
	// Mixed is 0 only if they all belong to one flow.
	Mixed uint16

	// Rules must be loaded after the packets are seen. The engine extends it
	// before it steers, so the table then knows every packet's flow.
	Rules *atomic.Pointer[classify.Table]
	Drops *drop.Counts
	// Refused, unless it is nil, collects the frames that are dropped. They last as
	// long as the burst's own. The Flow of each is its drop.Reason.
	Refused *[]packet.Desc
}

// Add classifies a frame, and adds it or counts it as dropped.
func (b *Burst) Add(rules *classify.Table, frame []byte, trust packet.Trust, stamp uint64) {
	d := &b.Descs[b.N]
	if reason := rules.Frame(frame, trust, d); reason != drop.None {
		b.Refuse(reason, frame, stamp, 0)
		return
	}
	d.Stamp = stamp
	b.Commit()
}

// Refuse counts a frame as dropped. As it may have no sound headers, its
// descriptor takes all of it for the payload.
func (b *Burst) Refuse(reason drop.Reason, frame []byte, stamp uint64, flags packet.Flags) {
	b.Drops[reason]++
	if b.Refused != nil {
		size := min(len(frame), math.MaxUint16)
		*b.Refused = append(*b.Refused, packet.Desc{
			Frame: mem.Addr(frame), Stamp: stamp, PayloadLen: uint16(size), Trailer: uint16(len(frame) - size), Flow: uint16(reason), Flags: flags,
		})
	}
}

// RefuseNext counts as dropped the packet that the caller has described in Descs[N].
func (b *Burst) RefuseNext(reason drop.Reason) {
	b.Drops[reason]++
	if b.Refused != nil {
		b.Descs[b.N].Flow = uint16(reason)
		*b.Refused = append(*b.Refused, b.Descs[b.N])
	}
}

// Commit adds the packet that the caller has described in Descs[N].
func (b *Burst) Commit() {
	d := &b.Descs[b.N]
	b.Bytes += uint64(d.PayloadLen)
	b.Mixed |= d.Flow ^ b.Descs[0].Flow
	b.N++
}
