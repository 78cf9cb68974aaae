package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// This file serves the self-test. The data path calls none of it.

// Fields of a completion that the data path does not read (struct mlx5_cqe64).
const (
	cqeHashAt     = 12
	cqeHashTypeAt = 16
	cqeTagAt      = 56
)

// A Completion is what the card said of a received frame. In a compressed block,
// all but Frame is that of the block's first frame.
type Completion struct {
	Frame      []byte // valid until Recycle
	Hash       uint32
	HashType   uint8 // 0 if nothing was hashed
	Tag        uint32
	Tunnelled  bool
	L3OK, L4OK bool
}

// PollRaw is Poll, and also returns the completions that brought a frame.
func (q *RX) PollRaw(b *backend.Burst) (taken int, raw []Completion) {
	if q.unpacker != nil {
		q.unpacker.inspected = true
	}
	consumed, slot := q.CQ.consumed, q.nextSlot()
	if taken = q.Poll(b); taken == 0 {
		return 0, nil
	}
	var cqes []cqe
	if q.unpacker != nil { // flushed entries are not among the taken, but they come last
		cqes = q.unpacker.cqes[:taken]
	} else {
		cqes = mem.Slice[cqe](q.CQ.addr(consumed), int(q.CQ.consumed-consumed))
	}
	frames := q.frames[slot:]
	if q.Striding {
		frames = q.unpacker.frames[:]
	}
	for i := range cqes {
		e, fields := &cqes[i], mem.BytesOf(&cqes[i])
		if size := be32(e.byteCnt); e.opcode() == cqeReceived && size <= uint32(q.Room) {
			raw = append(raw, Completion{
				Frame: mem.Slice[byte](frames[i], int(size)),
				Hash:  binary.BigEndian.Uint32(fields[cqeHashAt:]), HashType: fields[cqeHashTypeAt],
				Tag:       binary.BigEndian.Uint32(fields[cqeTagAt:]) & counterMask,
				Tunnelled: e.tunnel&cqeTunnelled != 0, L3OK: e.valid&cqeL3OK != 0, L4OK: e.valid&cqeL4OK != 0,
			})
		}
	}
	return taken, raw
}

// SawCompression reports whether a compressed block has come since Restart.
func (q *RX) SawCompression() bool { return q.unpacker != nil && len(q.unpacker.counts) > 0 }

// spoiled changes only a key's variant byte, so that it names no one else's memory.
func spoiled(lkey uint32) uint32 { return lkey ^ 0xff }

// Spoil gives every entry a wrong memory key, until Restart. The card may have
// fetched some of them already.
func (q *RX) Spoil() {
	lkey := q.LKey
	q.LKey = spoiled(lkey)
	for slot, frame := range q.frames {
		q.place(slot, frame)
	}
	q.LKey = lkey
}

// Spoil gives every later entry a wrong memory key.
func (q *TX) Spoil() { q.LKey = spoiled(q.LKey) }
