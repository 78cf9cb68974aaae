package ring

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/drop"
	"github.com/millrace-io/millrace/internal/mem"
	"github.com/millrace-io/millrace/internal/mmio"
	"github.com/millrace-io/millrace/internal/packet"
	"github.com/millrace-io/millrace/internal/uverbs"
)

// RXConfig describes a receive queue.
type RXConfig struct {
	WQ      Memory
	CQ      *CQ // of the same size
	Pool    *mem.Pool
	Room    int // bytes a frame
	LKey    uint32
	Channel int           // for completion events, or uverbs.NoChannel
	Clock   *uverbs.Clock // or nil
	Trust   packet.Trust
	Failed  func(error) // called once, on the tile
}

// An RX is a receive queue, and implements [backend.Queue].
//
// The card fills entries in order, and gives each one completion. So an entry
// keeps its frame from lap to lap, and reposting a burst is one store to the
// doorbell record. Only Keep rewrites an entry.
type RX struct {
	RXConfig
	frames []uintptr              // by slot
	slots  []uint16               // by frame
	event  uverbs.CompletionEvent // a local one would escape under the race detector
	armed  bool
	failed bool
}

// NewRX posts every frame. The work queue must be ready.
func NewRX(cfg RXConfig, poolSize int) *RX {
	q := &RX{RXConfig: cfg, frames: make([]uintptr, cfg.WQ.Size), slots: make([]uint16, poolSize)}
	for slot := range q.frames {
		q.place(slot, q.Pool.Frame(slot))
	}
	q.Recycle()
	return q
}

func (q *RX) place(slot int, frame uintptr) {
	q.frames[slot], q.slots[q.Pool.Index(frame)] = frame, uint16(slot)
	mem.Slice[dataSegment](q.WQ.Entries, q.WQ.Size)[slot] = dataSegment{be32(uint32(q.Room)), be32(q.LKey), be64(uint64(frame))}
}

// Poll implements [backend.Queue].
func (q *RX) Poll(b *backend.Burst) int {
	n := q.CQ.ready(backend.BurstSize)
	if n == 0 {
		return 0
	}
	frames := q.frames[q.CQ.slot(q.CQ.consumed):][:n]
	mmio.Prefetch(frames)
	cqes := mem.Slice[cqe](q.CQ.addr(q.CQ.consumed), n)
	rules := b.Rules.Load()
	taken := n
	for i := 0; i < n; i++ {
		if i += quick(b, rules, cqes[i:], frames[i:], q.Room); i < n && !q.slow(b, rules, &cqes[i], frames[i]) {
			taken--
		}
	}
	q.CQ.consumed += uint32(n)
	if taken == 0 {
		q.Recycle()
	}
	return taken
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
			if !q.failed {
				q.failed = true
				q.Failed(e.err("receive"))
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
		mmio.Publish(q.WQ.record(recordReceive), be32(uint32(uint16(q.CQ.consumed+uint32(q.WQ.Size)))))
	}
}

// Keep implements [backend.Queue] by giving the packet's entry a spare frame.
func (q *RX) Keep(d *packet.Desc) (backend.Held, bool) {
	spare, ok := q.Pool.Spare()
	if !ok {
		return backend.Held{}, false
	}
	q.place(int(q.slots[q.Pool.Index(d.Frame)]), spare)
	return backend.Held{Desc: *d, Pool: q.Pool, Ticket: q.Pool.Hold(d.Frame)}, true
}

// UnixNano implements [backend.Queue].
func (q *RX) UnixNano(stamp uint64) int64 {
	if q.Clock == nil {
		return 0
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

// Fill implements [backend.Queue].
func (q *RX) Fill() (waiting, size int) { return q.CQ.waiting(), q.WQ.Size }
