package backend

import (
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/classify"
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
}

// Add classifies a frame, and adds it or counts it as dropped.
func (b *Burst) Add(rules *classify.Table, frame []byte, trust packet.Trust, stamp uint64) {
	d := &b.Descs[b.N]
	if reason := rules.Frame(frame, trust, d); reason != drop.None {
		b.Drops[reason]++
		return
	}
	d.Stamp = stamp
	b.Commit()
}

// Commit adds the packet that the caller has described in Descs[N].
func (b *Burst) Commit() {
	d := &b.Descs[b.N]
	b.Bytes += uint64(d.PayloadLen)
	b.Mixed |= d.Flow ^ b.Descs[0].Flow
	b.N++
}
