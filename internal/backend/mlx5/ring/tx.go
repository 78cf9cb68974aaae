package ring

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/hw/simd"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const (
	segmentsPerBlock = BlockSize / SegmentSize
	headerSegments   = 2 // control and Ethernet
	// maxSegments keeps an entry's size within its 6-bit field, in whole blocks.
	maxSegments = 60

	inlineHeader   = 4
	maxInlineFrame = 220 // an entry with one such frame is four blocks
)

// TXConfig describes a send queue.
type TXConfig struct {
	SQ        Memory // of BlocksPerFrame blocks for each frame
	CQ        *CQ    // of one entry for each frame
	Number    uint32
	UAR       uintptr
	LKey      uint32
	MinInline int // leading bytes of each frame that go in its entry
	// MultiPacketSize is the largest multi-packet entry in bytes; 0 for none.
	MultiPacketSize int
	// InlineFrames copies small frames into multi-packet entries.
	InlineFrames bool
	NoVector     bool
	Failed       func(error) // called once, on the tile
}

// BlocksPerFrame returns the most blocks that sending one frame can take.
func BlocksPerFrame(minInline int, inlineFrames bool) int {
	if inlineFrames {
		return (headerSegments*SegmentSize + inlineHeader + maxInlineFrame) / BlockSize
	}
	if minInline > 0 {
		return 2
	}
	return 1
}

// A TX is a send queue, and implements [sendring.Transmitter]. The queue has
// blocks enough for all the ring's frames, so only those can run out.
type TX struct {
	TXConfig
	ring     *sendring.Ring
	spans    []span // by an entry's first block
	blocks   uint32 // posted so far
	perEntry uint32 // the most frames in an entry
	vector   bool
	failed   bool
}

// A span is the frames of one entry. Every entry has one, because an error can
// complete an entry that asked for no completion.
type span struct{ first, end uint32 }

// NewTX makes a ready queue pair the transmitter of ring.
func NewTX(cfg TXConfig, ring *sendring.Ring) *TX {
	q := &TX{TXConfig: cfg, ring: ring, spans: make([]span, cfg.SQ.Size), vector: simd.AVX2 && !cfg.NoVector}
	q.perEntry = uint32(max(1, min(cfg.MultiPacketSize/SegmentSize, maxSegments)-headerSegments))
	if q.perEntry > 4 {
		q.perEntry &^= 3 // putSegmentsVector works by fours
	}
	q.InlineFrames = q.InlineFrames && int(q.perEntry)*SegmentSize >= inlineHeader+maxInlineFrame
	ring.Attach(q)
	return q
}

var offloadFlags = [4]uint8{
	sendring.OffloadPlain:  sumL3 | sumL4,
	sendring.OffloadTunnel: sumL3 | sumInnerL3 | sumInnerL4,
}

// segment returns the address of the nth segment of the entry being built,
// which may wrap around the queue's end.
func (q *TX) segment(n uint32) uintptr {
	return q.SQ.Entries + uintptr((q.blocks*segmentsPerBlock+n)&uint32(q.SQ.Size*segmentsPerBlock-1))*SegmentSize
}

// Flush implements [sendring.Transmitter], with one doorbell and one completion.
func (q *TX) Flush() {
	r := q.ring
	if q.failed {
		q.abandon()
	}
	if r.Flushed == r.Posted || q.failed {
		return
	}
	var control *[2]uint64
	if q.MinInline > 0 || q.InlineFrames {
		control = q.putCopies()
	} else {
		control = q.putPointers()
	}
	mem.At[controlSegment](mem.AddrOf(control)).flags = wantCQE
	mmio.Ring(q.SQ.record(recordSend), be32(uint32(uint16(q.blocks))), q.UAR+uarSend, control[0])
}

// Segments are written as whole words: reading back narrower stores would stall.
func ethernetSegment(o sendring.Offload) uint64 {
	return uint64(offloadFlags[o&3]) << (8 * ethernetSumsAt)
}

// finish completes the entry of the frames in s.
func (q *TX) finish(control *[2]uint64, opcode, segments uint32, s span) {
	control[0], control[1] = be64(uint64(uint32(uint16(q.blocks))<<8|opcode)<<32|uint64(q.Number<<8|segments)), 0
	q.spans[int(q.blocks)&(q.SQ.Size-1)] = s
	q.blocks += (segments + segmentsPerBlock - 1) / segmentsPerBlock
}

// putPointers makes entries that each point at as many frames as fit and share an
// offload. It returns the last one's control segment.
func (q *TX) putPointers() (control *[2]uint64) {
	for r := q.ring; r.Flushed != r.Posted; {
		first, block := r.Flushed, int(q.blocks)&(q.SQ.Size-1)
		frames, buffers := r.Frames[r.Slot(first):], r.Buffers[r.Slot(first):]
		// Stopping at either ring's end leaves nothing to wrap in the loops.
		most := min(int(min(r.Posted-first, q.perEntry)), len(frames), (q.SQ.Size-block)*segmentsPerBlock-headerSegments)
		entry, offload := mem.At[[maxSegments][2]uint64](q.SQ.Entries+uintptr(block)*BlockSize), frames[0].Offload
		entry[1][0], entry[1][1] = ethernetSegment(offload), 0
		n, opcode := 0, uint32(opSend)
		if most >= 4 && q.vector {
			n = putSegmentsVector(&entry[headerSegments], &frames[0], &buffers[0], most, q.LKey)
		}
		if n < most {
			n += putSegments(entry[headerSegments+n:], frames[n:most], buffers[n:], offload, q.LKey)
		}
		if n > 1 {
			opcode = opMultiPacket
		}
		control, r.Flushed = &entry[0], first+uint32(n)
		q.finish(control, opcode, headerSegments+uint32(n), span{first, r.Flushed})
	}
	return control
}

// putSegments writes a dataSegment, in two stores, for each frame until one has another offload.
func putSegments(segments [][2]uint64, frames []sendring.Outgoing, buffers []uintptr, offload sendring.Offload, lkey uint32) (n int) {
	segments, buffers = segments[:len(frames)], buffers[:len(frames)]
	for ; n < len(frames) && frames[n].Offload == offload; n++ {
		segments[n][0] = be64(uint64(frames[n].Len)<<32 | uint64(lkey))
		segments[n][1] = be64(uint64(buffers[n]) + uint64(frames[n].Offset))
	}
	return n
}

// putCopies is putPointers for a queue whose entries hold bytes of their frames.
func (q *TX) putCopies() (control *[2]uint64) {
	for r := q.ring; r.Flushed != r.Posted; {
		first, ethernet := r.Flushed, mem.At[[2]uint64](q.segment(1))
		ethernet[0], ethernet[1] = ethernetSegment(r.Frames[r.Slot(first)].Offload), 0
		opcode, segments := uint32(opSend), uint32(0)
		if q.MinInline > 0 {
			segments = q.putInlined(mem.At[[SegmentSize]byte](q.segment(1)))
		} else {
			opcode, segments = opMultiPacket, q.putFrames()
		}
		control = mem.At[[2]uint64](q.segment(0))
		q.finish(control, opcode, segments, span{first, r.Flushed})
	}
	return control
}

// putFrames fills an entry. It copies small frames into it, which spares the card
// a read for each, and points at the others.
func (q *TX) putFrames() (segments uint32) {
	r := q.ring
	offload := r.Frames[r.Slot(r.Flushed)].Offload
	for segments = headerSegments; r.Flushed != r.Posted; r.Flushed++ {
		frame, addr, need := r.Frames[r.Slot(r.Flushed)], mem.Addr(r.Frame(r.Flushed)), uint32(1)
		if frame.Len <= maxInlineFrame {
			need = (inlineHeader + frame.Len + SegmentSize - 1) / SegmentSize
		}
		if frame.Offload != offload || segments+need > headerSegments+q.perEntry {
			break
		}
		if frame.Len > maxInlineFrame {
			*mem.At[dataSegment](q.segment(segments)) = dataSegment{be32(frame.Len), be32(q.LKey), be64(uint64(addr))}
		} else { // whole segments: a frame's buffer is longer than any of these
			first := mem.At[[SegmentSize]byte](q.segment(segments))
			le.PutUint32(first[:], be32(inlineBit|frame.Len))
			*(*[SegmentSize - inlineHeader]byte)(first[inlineHeader:]) = *mem.At[[SegmentSize - inlineHeader]byte](addr)
			for i := uint32(1); i < need; i++ {
				*mem.At[[SegmentSize]byte](q.segment(segments + i)) = *mem.At[[SegmentSize]byte](addr + uintptr(i*SegmentSize-inlineHeader))
			}
		}
		segments += need
	}
	return segments
}

// putInlined copies the start of one frame into an entry, and points at the rest.
func (q *TX) putInlined(ethernet *[SegmentSize]byte) (segments uint32) {
	r := q.ring
	frame := r.Frame(r.Flushed)
	r.Flushed++
	size := q.MinInline
	if size == packet.EthernetSize+packet.TagSize && len(frame) >= size && isTag(frame[12:]) && isTag(frame[16:]) {
		size += packet.TagSize // L2 mode wants the whole Ethernet header
	}
	// A frame shorter than that is padded from its buffer.
	head := mem.Slice[byte](mem.Addr(frame), size)
	clear(head[min(size, len(frame)):])
	le.PutUint16(ethernet[ethernetInlineSizeAt:], be16(uint16(size)))
	head = head[copy(ethernet[ethernetInlineAt:], head):]
	for segments = headerSegments; len(head) > 0; segments++ {
		head = head[copy(mem.At[[SegmentSize]byte](q.segment(segments))[:], head):]
	}
	if len(frame) > size { // a segment of length 0 would mean 2 GiB
		rest := frame[size:]
		*mem.At[dataSegment](q.segment(segments)) = dataSegment{be32(uint32(len(rest))), be32(q.LKey), be64(uint64(mem.Addr(rest)))}
		segments++
	}
	return segments
}

func isTag(b []byte) bool {
	etherType := be16(le.Uint16(b))
	return etherType == packet.TypeVLAN || etherType == packet.TypeQinQ
}

// Reap implements [sendring.Transmitter].
func (q *TX) Reap() {
	n := q.CQ.ready(backend.BurstSize)
	if n == 0 {
		return
	}
	r, cqes := q.ring, mem.Slice[cqe](q.CQ.addr(q.CQ.consumed), n)
	for i := range cqes {
		e := &cqes[i]
		s := q.spans[int(be16(e.wqeCounter))&(q.SQ.Size-1)]
		if s.end-r.Done > r.Flushed-r.Done {
			continue // it names no entry in flight
		}
		sentEnd := s.end // a completion also covers all earlier entries
		if e.opcode() != cqeSent {
			if sentEnd = r.Done; !q.failed && s.first-r.Done <= s.end-r.Done {
				sentEnd = s.first
			}
			if !q.failed {
				q.failed = true
				q.Failed(e.err("send"))
			}
		}
		r.Complete(sentEnd)
		if sentEnd != s.end {
			r.Fail(s.end)
		}
	}
	q.CQ.consumed += uint32(n)
	q.CQ.publish()
	if q.failed {
		q.abandon()
	}
}

// abandon counts the frames that a failed queue will never take, once the card
// has given back those before them.
func (q *TX) abandon() {
	if r := q.ring; r.Done == r.Flushed {
		r.Flushed = r.Posted
		r.Fail(r.Posted)
	}
}

// Stop counts all that a queue has not sent as failed. The queue pair must have
// been reset or destroyed. It leaves the memory as a new TX needs it.
func (q *TX) Stop() {
	q.Failed = func(error) {} // its cause is being dealt with
	for q.CQ.ready(1) > 0 {
		q.Reap()
	}
	q.ring.Fail(q.ring.Flushed)
	q.failed = true
	mmio.Publish(q.SQ.record(recordSend), 0)
}
