package ring

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/hw/simd"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Frames are found by counting completions. If the card disagreed, old bytes would
// pass for new packets, with its word on their checksums.
var errOutOfTurn = errors.New("the card completed a receive entry out of turn")

// RXConfig describes a receive queue.
type RXConfig struct {
	WQ      Memory
	CQ      *CQ // with room for all that the work queue can complete
	Pool    *mem.Pool
	Room    int // bytes a frame
	LKey    uint32
	Channel int           // for completion events, or uverbs.NoChannel
	Clock   *uverbs.Clock // or nil
	Trust   packet.Trust
	Failed  func(error) // called once, on the tile

	Striding   bool // each entry is a buffer for many packets
	Compressed bool // the card may compress completions
	NoVector   bool
}

// An RX is a receive queue, and implements [backend.Queue].
//
// The card fills entries in order. So an entry keeps its frame from lap to lap,
// and reposting a burst is one store to the doorbell record. Only Keep rewrites
// an entry.
type RX struct {
	RXConfig
	frames   []uintptr // by slot; with striding, the buffers
	slots    []uint16  // by frame
	finished uint32    // entries that the card and we are done with
	unpacker *unpacker // nil unless completions are compressed or strided
	shapes   *shapes   // nil without the vector instructions
	lone     loneFlow
	backlog  bool // the last burst was full

	event  uverbs.CompletionEvent // a local one would escape under the race detector
	armed  bool
	failed bool
}

// NewRX posts every frame. The work queue must be ready.
func NewRX(cfg RXConfig, poolSize int) *RX {
	q := &RX{RXConfig: cfg, slots: make([]uint16, poolSize)}
	q.frames = make([]uintptr, cfg.WQ.Size, cfg.WQ.Size+len(idleFrames))
	for slot := range q.frames {
		if q.frames[slot] = q.Pool.Frame(0) + uintptr(slot)*StridingBuffer; !q.Striding {
			q.frames[slot] = q.Pool.Frame(slot)
		}
	}
	beyond := q.frames[len(q.frames):cap(q.frames)] // only for a lookahead, so it may go stale
	for i := range beyond {
		beyond[i] = q.frames[i%len(q.frames)]
	}
	if simd.AVX2 && !cfg.NoVector {
		q.shapes = newShapes(cfg.Room)
	}
	q.Restart(cfg.WQ, cfg.CQ)
	return q
}

// Restart posts every frame to a work queue that is new or has been reset, and
// is now ready.
func (q *RX) Restart(wq Memory, cq *CQ) {
	q.armed = q.armed && cq == q.CQ
	q.WQ, q.CQ, q.finished, q.failed = wq, cq, 0, false
	if q.Striding || q.Compressed {
		q.unpacker = newUnpacker(cq)
	}
	for slot, frame := range q.frames {
		q.place(slot, frame)
	}
	q.Recycle()
}

// Stop posts nothing more, and has drain poll until the completions are gone.
// The work queue must have been reset, which also wants its record at zero.
func (q *RX) Stop(drain func()) {
	q.Drain(drain)
	mmio.Publish(q.WQ.record(recordReceive), 0)
}

// Halt posts nothing more, and reports no further failure, until Restart.
func (q *RX) Halt() { q.failed = true }

// Drain is Stop for a work queue that is to be destroyed.
func (q *RX) Drain(drain func()) {
	q.Halt()
	for laps := q.CQ.Size; laps > 0; laps-- {
		if waiting, _ := q.Fill(); waiting == 0 {
			break
		}
		drain()
	}
}

func (q *RX) fail(err error) {
	if !q.failed {
		q.failed = true
		q.Failed(err)
	}
}

func (q *RX) place(slot int, frame uintptr) {
	segments := mem.Slice[dataSegment](q.WQ.Entries, q.WQ.Size*EntrySize(q.Striding)/SegmentSize)
	if q.Striding { // the first segment is an unused link
		segments[2*slot+1] = dataSegment{be32(StridingBuffer), be32(q.LKey), be64(uint64(frame))}
		return
	}
	q.frames[slot], q.slots[q.Pool.Index(frame)] = frame, uint16(slot)
	segments[slot] = dataSegment{be32(uint32(q.Room)), be32(q.LKey), be64(uint64(frame))}
}

// Poll implements [backend.Queue].
func (q *RX) Poll(b *backend.Burst) int {
	if q.unpacker != nil {
		return q.pollBurst(b)
	}
	cq, n := q.CQ, q.CQ.consumed
	if !cq.written(n) {
		q.backlog = false
		return 0
	}
	if q.backlog && q.shapes.steady != nil && b.N == 0 {
		if taken := q.takeSteady(b); taken > 0 {
			return taken
		}
	}
	// A tile that keeps up gets most packets alone.
	e := mem.At[cqe](cq.addr(n))
	if cq.written(n+1) || b.N != 0 || !e.completes(q.finished) || !q.lone.take(b, e, q.frames[q.nextSlot()], q.Room) {
		return q.pollBurst(b)
	}
	cq.consumed++
	q.finished++
	q.backlog = false
	return 1
}

// takeSteady is for a backlog whose last burst was all alike. If the next is full,
// it spares the pass over the owner bytes: the vector loop checks each against the
// first one's, which Poll has seen.
func (q *RX) takeSteady(b *backend.Burst) int {
	const full = backend.BurstSize
	cq, frames := q.CQ, q.frames[q.nextSlot():]
	if len(frames) < full || cq.slot(cq.consumed)+full > cq.Size || !cq.written(cq.consumed+full-1) {
		return 0
	}
	cqes := mem.At[[full]cqe](cq.addr(cq.consumed))
	if !cqes[0].completes(q.finished) || !cqes[full-1].completes(q.finished+full-1) {
		return 0
	}
	mmio.Prefetch(frames[:full])
	s, rules := q.shapes, b.Rules.Load()
	s.ahead = lookaheadTo(cq.addr(cq.consumed+full), frames)
	taken := s.takeAlike(b, rules, rules.PortsOf(&s.steady.layout), s.steady, cqes[:], frames, 0)
	cq.consumed += uint32(taken)
	q.finished += uint32(taken)
	q.backlog = taken == full
	return taken
}

func (q *RX) pollBurst(b *backend.Burst) int {
	var cqes []cqe
	frames := q.frames[q.nextSlot():]
	most := min(backend.BurstSize, len(frames))
	switch {
	case q.unpacker == nil:
		cqes = mem.Slice[cqe](q.CQ.addr(q.CQ.consumed), q.CQ.ready(most))
		q.CQ.consumed += uint32(len(cqes))
		q.finished += uint32(len(cqes))
	case q.Striding:
		cqes, frames = q.unpackStrides()
	default:
		cqes = q.decompress(most)
	}
	if len(cqes) == 0 {
		q.backlog = false
		return 0
	}
	if last := &cqes[len(cqes)-1]; !q.Striding && last.opcode() == cqeReceived && !last.completes(q.finished-1) {
		q.fail(errOutOfTurn)
		b.Drops[drop.ReceiveError] += uint64(len(cqes))
		return len(cqes)
	}
	frames = frames[:len(cqes)]
	rules := b.Rules.Load()
	taken, i := len(cqes), 0
	if q.shapes != nil && len(cqes) >= shortestRun {
		q.prefetch(cqes, frames, len(cqes) == most && !q.Striding)
		i = q.shapes.take(b, rules, cqes, frames)
	} else {
		q.backlog = false
		mmio.Prefetch(frames)
		i = plainRun(b, rules, cqes, frames, q.Room)
	}
	if i == taken {
		return taken
	}
	for ; i < len(cqes); i++ {
		if i += quick(b, rules, cqes[i:], frames[i:], q.Room); i < len(cqes) && !q.slow(b, rules, &cqes[i], frames[i]) {
			taken--
		}
	}
	if taken == 0 {
		q.Recycle()
	}
	return taken
}

func (q *RX) nextSlot() int { return int(q.finished) & (len(q.frames) - 1) }

// prefetch starts loading a burst's frames. A full burst suggests a backlog, so the
// vector path then prefetches the next as it goes; with none, that would only fetch
// lines that the card is about to write. Such frames are thus asked for twice, which
// measures faster on cold memory than once at any distance.
func (q *RX) prefetch(cqes []cqe, frames []uintptr, full bool) {
	mmio.Prefetch(frames)
	q.backlog = full
	if full {
		q.shapes.ahead = lookaheadTo(q.CQ.addr(q.CQ.consumed), frames)
	} else {
		q.shapes.ahead = lookahead{mem.Addr(cqes), &idleFrames}
	}
}

// slow takes any completion, and reports whether it stands for a packet.
func (q *RX) slow(b *backend.Burst, rules *classify.Table, e *cqe, frame uintptr) bool {
	if size := be32(e.byteCnt); e.opcode() == cqeReceived && size <= uint32(q.Room) {
		trust := q.Trust
		if e.valid&sumsOK == sumsOK && e.tunnel&cqeTunnelled != 0 {
			trust |= packet.TrustInner
		} else if e.valid&sumsOK == sumsOK {
			trust |= packet.TrustPlain
		}
		b.Add(rules, mem.Slice[byte](frame, int(size)), trust, be64(e.timestamp))
		return true
	}
	reason := drop.ReceiveError
	if e.opcode() == cqeReceiveError {
		switch syndrome := e.failure().syndrome; syndrome {
		case syndromeLength:
			reason = drop.TooLong
		case syndromeOperation, syndromeProtection, syndromeFlushed: // cqe_syndrome_needs_recover
			if !q.failed { // spares making an error for each flushed entry
				q.fail(e.err("receive"))
			}
			if syndrome == syndromeFlushed {
				return false // an unused entry coming back
			}
		}
	}
	b.Drops[reason]++
	return true
}

// Recycle implements [backend.Queue]. The completions are freed first, so that
// there is room for those of the reposted entries.
func (q *RX) Recycle() {
	q.CQ.publish()
	if !q.failed {
		mmio.Publish(q.WQ.record(recordReceive), be32(uint32(uint16(q.finished+uint32(q.WQ.Size)))))
	}
}

// Keep implements [backend.Queue] by giving the packet's entry a spare frame. With
// striding, where one packet would hold a whole buffer, it copies instead.
func (q *RX) Keep(h *backend.Held) bool {
	spare, ok := q.Pool.Spare()
	if !ok {
		return false
	}
	if d := &h.Desc; q.Striding {
		frame := d.Bytes()
		d.Frame = spare
		copy(d.Bytes(), frame)
	} else {
		q.place(int(q.slots[q.Pool.Index(d.Frame)]), spare)
	}
	h.Pool, h.Ticket = q.Pool, q.Pool.Hold(h.Desc.Frame)
	return true
}

// UnixNano implements [backend.Queue].
func (q *RX) UnixNano(stamp uint64) int64 {
	if q.Clock == nil {
		return backend.NoTime
	}
	return q.Clock.UnixNano(stamp)
}

// Arm implements [backend.Queue]. An earlier request stands until its event is read.
func (q *RX) Arm() int {
	if q.Channel != uverbs.NoChannel && !q.armed {
		q.CQ.arm()
		q.armed = true
	}
	return q.Channel
}

// Woken implements [backend.Queue].
func (q *RX) Woken() {
	switch n, err := unix.Read(q.Channel, mem.BytesOf(&q.event)); {
	case n > 0:
		q.CQ.events++
		q.armed = false
	case err == unix.EAGAIN || err == unix.EINTR:
	default: // the device is gone, and the channel would stay readable for good
		q.Channel = uverbs.NoChannel
	}
}

// Fill implements [backend.Queue]. With striding it counts strides.
func (q *RX) Fill() (waiting, size int) {
	if q.unpacker != nil {
		return q.waitingPlaces(), q.CQ.Size
	}
	return q.CQ.waiting(), q.CQ.Size
}
