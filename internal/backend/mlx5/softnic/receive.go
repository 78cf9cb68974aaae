package softnic

import (
	"time"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Fate is what became of a frame.
type Fate uint8

// The fates.
const (
	Queued    Fate = iota // it has a completion, which may be an error
	Dropped               // its queue was full or stopped; counted as out_of_buffer
	Unsteered             // no rule took it, or the link is down
	Full                  // its queue was full; not counted, so offer it again
)

func (f Fate) String() string { return [...]string{"queued", "dropped", "unsteered", "full"}[f] }

// Receive takes a frame from the wire, now. It allocates nothing.
func (c *Card) Receive(frame []byte) Fate { return c.receive(frame, time.Now(), false, nil) }

// Offer is Receive without loss, for a frame that arrived at a given time. Only
// a queue that has failed still drops it.
func (c *Card) Offer(frame []byte, at time.Time) Fate { return c.receive(frame, at, true, nil) }

// receive takes a frame from the wire, or from a sender on this port.
func (c *Card) receive(frame []byte, at time.Time, lossless bool, sender *context) Fate {
	var p parsed
	p.parse(frame, &c.cfg)
	if !c.cfg.NoChecksums {
		p.verify(frame)
	}
	c.mu.Lock()
	carrier, fate := c.carrier, Unsteered
	if sender != nil {
		c.stats.Looped++
		carrier = true
	}
	if carrier {
		fate = c.steer(frame, &p, c.ticksAt(at), lossless, sender)
	}
	c.mu.Unlock()
	if fate == Unsteered && carrier && c.cfg.ToKernel != nil {
		c.cfg.ToKernel(frame)
	}
	return fate
}

// steer gives a copy to each destination of the first entry that matches. The
// fate is that of the first copy.
func (c *Card) steer(frame []byte, p *parsed, stamp uint64, lossless bool, sender *context) (first Fate) {
	entry := c.flows.match(&p.key)
	if entry == nil || entry.exempt {
		return Unsteered
	}
	for i, h := range entry.destinations {
		if !h.takes(frame, sender) {
			continue
		}
		hash, hashType := h.hash(p)
		q := h.table.queues[hash&uint32(len(h.table.queues)-1)]
		fate := Dropped
		if q.state == stateReady && !q.cq.broken && q.hasRoom(len(frame)) {
			if e := q.scatter(frame); e != nil {
				p.describe(e, h.tunnelOffload)
				be.PutUint32(e[12:], hash)
				e[16] = hashType
				be.PutUint32(e[32:], q.userIndex)
				be.PutUint64(e[48:], stamp)
				be.PutUint32(e[56:], entry.tag)
				q.complete(e, len(frame))
			}
			if !q.cq.broken {
				fate = Queued
			}
		} else if lossless && i == 0 && q.state == stateReady && !q.cq.broken {
			return Full
		}
		if fate == Dropped {
			*q.outOfBuffer()++
		}
		if i == 0 {
			first = fate
		}
	}
	if entry.counter != nil {
		entry.counter.packets++
		entry.counter.bytes += uint64(len(frame))
	}
	return first
}

// scatter copies a frame into the next entry's buffer, and returns the
// completion to fill in. After an error it returns nil.
func (q *workQueue) scatter(frame []byte) *[cqeSize]byte {
	card, size := q.cq.context.card, uint32(q.entrySize())
	buffer := q.resolve(card, q.entries[uint32(q.head)&(q.size-1)*size+size-segmentSize:], true)
	if whole := q.strides * q.strideSize; whole > 0 && buffer != nil {
		if len(buffer) != whole {
			card.fault("receive queue %#x: a buffer of %d bytes for %d strides of %d", q.number, len(buffer), q.strides, q.strideSize)
			buffer = nil
		} else {
			buffer = buffer[q.used*q.strideSize+q.shift:]
		}
	}
	switch {
	case buffer == nil:
		q.reject(syndromeProtection)
		q.fail()
	case len(frame) > len(buffer) || q.strides > 0 && q.shift+len(frame) > 0xffff:
		q.reject(syndromeLength)
	default:
		copy(buffer, frame)
		if q.endPadding {
			padToLine(buffer, len(frame))
		}
		return q.cq.nextReceived()
	}
	return nil
}

// padToLine spoils what follows a frame, up to the end of its cache line or its buffer.
func padToLine(buffer []byte, size int) {
	const line = 64
	padding := buffer[size:]
	for i := range min(len(padding), int(-(mem.Addr(buffer)+uintptr(size))%line)) {
		padding[i] = 0xee
	}
}

func (q *workQueue) complete(e *[cqeSize]byte, size int) {
	if q.strides > 0 {
		q.cq.context.card.stats.Strided++
		q.completeStrides(e, max(q.stridesFor(size), 1), uint32(q.shift+size))
		return
	}
	be.PutUint32(e[44:], uint32(size))
	q.cq.commitReceived(e, q.head)
	q.advance()
}

// describe writes what the parser found into a completion (struct mlx5_cqe64).
func (p *parsed) describe(e *[cqeSize]byte, tunnelOffload bool) {
	l := &p.layers[outer]
	if tunnelOffload && p.layers[inner].version != 0 {
		e[0] = 1 | bit(l.version == 6, 2)
		l = &p.layers[inner]
	}
	e[28] = 1 | bit(l.l3OK, 2) | bit(l.l4OK, 4)
	e[29] = bit(l.version == 6, 1<<2) | bit(l.version == 4, 2<<2) | bit(l.hasUDP, 2<<4) | bit(l.fragment, 1<<7)
}
