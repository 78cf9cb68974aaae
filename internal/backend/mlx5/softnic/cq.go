package softnic

import (
	"math/bits"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// From linux/mlx5/device.h and cq.h.
const (
	cqeSize = 64

	opcodeSent, opcodeReceived          = 0, 2
	opcodeSendError, opcodeReceiveError = 13, 14
	opcodeInvalid                       = 15

	syndromeLength, syndromeOperation   = 1, 2
	syndromeProtection, syndromeFlushed = 4, 5

	indexMask = 1<<24 - 1
)

type completionQueue struct {
	object
	ring
	*compressor // or nil
	context     *context
	uar         *uar
	channel     *eventPipe
	workQueues  []*workQueue
	userHandle  uint64
	number      uint32

	produced uint32
	room     uint32 // as of the last look at the record
	events   uint32
	armed    bool
	broken   bool
}

func (r *request) createCQ() (err error) {
	const hasUARPage = 2
	in, entries := r.driverIn, r.in.u32(16)
	switch {
	case entries >= maxCQ || r.in.u32(20) >= vectors:
		return refuse(unix.EINVAL, "%d entries on vector %d", entries, r.in.u32(20))
	case in.u32(16) != cqeSize || in.u16(22) != hasUARPage || !zero(in[26:]):
		return refuse(unix.EINVAL, "wrong entry size, flags or reserved fields")
	}
	q := &completionQueue{context: r.context, userHandle: r.in.u64(8), number: r.card.nextNumber()}
	if q.compressor, err = r.compressor(1 << bits.Len32(entries)); err != nil {
		return err
	}
	if fd := int(int32(r.in.u32(24))); fd >= 0 {
		i := slices.IndexFunc(r.channels, func(p *eventPipe) bool { return p.reader == fd && !p.readerClosed() })
		if i < 0 {
			return refuse(unix.EBADF, "descriptor %d is no completion channel", fd)
		}
		q.channel = r.channels[i]
	}
	if q.uar, err = r.uarNumbered(uint32(in.u16(24))); err != nil {
		return err
	}
	if q.ring, err = r.card.pinRing(&q.object, in.u64(0), in.u64(8), 1<<bits.Len32(entries), cqeSize); err != nil {
		return err
	}
	for e := range slices.Chunk(q.entries, cqeSize) {
		if e[63]>>4 != opcodeInvalid {
			r.card.fault("%s: the entries are not marked invalid, so they read as completions", CreateCQ)
			break
		}
	}
	q.uar.cqs = append(q.uar.cqs, q)
	q.onDestroy(func() {
		q.uar.cqs = without(q.uar.cqs, q)
		q.channel.retract(mem.BytesOf(&q.userHandle))
	})
	r.out.put32(0, r.add(q, "CQ", q.uar), q.size-1)
	r.driverOut.put32(0, q.number)
	return nil
}

// reserve reports whether n more entries fit, and breaks the queue if not.
func (q *completionQueue) reserve(n uint32) bool {
	if q.room < n && !q.broken {
		consumed := q.word(0)
		if unread := (q.produced - consumed) & indexMask; consumed > indexMask || unread > q.size {
			q.context.card.fault("completion queue %#x: its record claims %d entries of %d written", q.number, consumed, q.produced&indexMask)
			q.overrun()
		} else if q.room = q.size - unread; q.room < n {
			q.context.card.fault("completion queue %#x overran", q.number)
			q.overrun()
		}
	}
	return !q.broken
}

func (q *completionQueue) slot(ahead uint32) *[cqeSize]byte {
	return (*[cqeSize]byte)(q.entries[(q.produced+ahead)&(q.size-1)*cqeSize:])
}

// next returns the next entry, blank up to its last word, or nil if the queue
// is broken. The caller must then commit it.
func (q *completionQueue) next() *[cqeSize]byte {
	if q.closeBlock(); !q.reserve(1) {
		return nil
	}
	e := q.slot(0)
	*(*[60]byte)(e[:]) = [60]byte{}
	return e
}

// commit hands over an entry by writing its last word. Its kind is the opcode
// and the format, as they lie in the last byte.
func (q *completionQueue) commit(e *[cqeSize]byte, kind uint8, counter uint16) {
	q.commitSlots(e, kind, counter, 1)
}

func (q *completionQueue) commitSlots(e *[cqeSize]byte, kind uint8, counter uint16, slots uint32) {
	owner := min(q.produced&q.size, 1)
	atomic.StoreUint32(mem.At[uint32](mem.AddrOf(&e[60])), uint32(bits.ReverseBytes16(counter))|(uint32(kind)|owner)<<24)
	q.produced += slots
	q.room -= slots
	if q.armed {
		q.notify()
	}
	q.context.card.readArm(q.uar)
}

func (q *completionQueue) commitError(opcode, syndrome uint8, number, byteCount uint32, counter uint16) {
	if e := q.next(); e != nil {
		be.PutUint32(e[44:], byteCount)
		e[55] = syndrome
		be.PutUint32(e[56:], number)
		q.commit(e, opcode<<4, counter)
	}
}

func (q *completionQueue) overrun() {
	q.broken = true
	q.context.report(q.userHandle, eventCQError)
}

// arm takes a request for one event: a sequence number and the consumer's index.
func (q *completionQueue) arm(request uint32) {
	unread, record := (q.produced-request)&indexMask, q.word(1)
	switch card := q.context.card; {
	case request>>28 != q.events&3:
		card.fault("completion queue %#x: armed with sequence number %d after %d events, which a card ignores", q.number, request>>28, q.events)
	case record>>28 != request>>28 || (record-request)&indexMask > q.size:
		card.fault("completion queue %#x: armed with %#x, but its record holds %#x", q.number, request, record)
	case unread > indexMask/2:
		card.fault("completion queue %#x: armed at an entry that is not yet written", q.number)
	case unread > 0:
		q.notify()
	default:
		q.armed = true
	}
}

func (q *completionQueue) notify() {
	q.armed = false
	q.events++
	q.context.card.stats.Wakeups++
	q.channel.send(mem.BytesOf(&q.userHandle))
}
