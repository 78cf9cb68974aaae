package softnic

import "time"

// From linux/mlx5/device.h and qp.h.
const (
	opNop, opSend, opMultiPacket = 0x00, 0x0a, 0x29

	wantsCompletion = 0x08
	inlineSegment   = 1 << 31

	minFrame = 60
)

// A wire holds one fetched entry and its frames.
type wire struct {
	entry  []byte
	bytes  []byte
	starts []int // of each frame in bytes, and of the next
}

// run fetches and sends the entries that are due. It lets go of the card's lock
// while their frames go out.
func (q *sendQueue) run(w *wire) (sent bool) {
	c, resets := q.cq.context.card, q.resets
	if q.head == q.fetchTo && q.head != q.posted {
		q.fetchTo, q.due = q.posted, time.Now().Add(c.cfg.SendDelay)
	}
	if q.head == q.fetchTo || time.Now().Before(q.due) {
		return false
	}
	for ; q.head != q.fetchTo && !c.holdSends; sent = true {
		index := q.head
		blocks, syndrome := q.fetch(w)
		q.head += blocks
		if syndrome != 0 {
			q.fail(syndrome)
			q.cq.commitError(opcodeSendError, syndrome, q.number, 0, index)
			q.syndrome = syndromeFlushed
			continue
		}
		c.stats.SendEntries++
		c.transmit(w, q.cq.context)
		if q.resets != resets {
			break
		}
		if w.entry[11]&wantsCompletion == 0 && !q.signalAll {
			continue
		}
		if e := q.cq.next(); e != nil {
			c.stats.SendCompletions++
			be.PutUint32(e[56:], uint32(w.entry[3])<<24|q.number)
			q.cq.commit(e, opcodeSent<<4, index)
		}
	}
	return sent
}

func (c *Card) transmit(w *wire, sender *context) {
	c.stats.SentFrames += uint64(len(w.starts) - 1)
	loops, out := c.loopsBack(), c.cfg.Transmit != nil && c.carrier
	if !loops && !out {
		return
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	for i, end := range w.starts[1:] {
		frame := w.bytes[w.starts[i]:end:end]
		if consumed := loops && c.loopBack(frame, sender); !consumed && out {
			c.cfg.Transmit(frame)
		}
	}
}

// fetch reads the next entry and gathers its frames, or gives an error's syndrome.
func (q *sendQueue) fetch(w *wire) (blocks uint16, syndrome uint8) {
	control := q.block(q.head)
	segments := int(control[7] & 0x3f)
	blocks = uint16(segments+3) / 4
	fits := blocks > 0 && blocks <= q.fetchTo-q.head
	if !fits {
		blocks = q.fetchTo - q.head
	}
	switch {
	case q.state == stateError:
		return blocks, q.syndrome
	case !fits || segments*segmentSize > maxSendEntry:
		return blocks, q.invalid("has %d segments, which the record does not cover", segments)
	case be.Uint32(control)>>8 != uint32(q.head) || be.Uint32(control[4:])>>6 != q.number<<2:
		return blocks, q.invalid("has the wrong index or queue number")
	case !zero(control[8:11]) || control[11]&^wantsCompletion != 0 || !zero(control[12:16]):
		return blocks, q.invalid("has reserved bits in its control segment")
	}
	w.entry, w.bytes, w.starts = w.entry[:0], w.bytes[:0], append(w.starts[:0], 0)
	for i := range blocks {
		w.entry = append(w.entry, q.block(q.head+i)...)
	}
	w.entry = w.entry[:segments*segmentSize]
	if control[3] == opNop {
		return blocks, 0
	}
	return blocks, q.gather(w)
}

func (q *sendQueue) invalid(format string, args ...any) (syndrome uint8) {
	q.fault("entry %d "+format, append([]any{q.head}, args...)...)
	return syndromeOperation
}

func (q *sendQueue) gather(w *wire) (syndrome uint8) {
	const inlineAt = 30
	cfg, e := &q.cq.context.card.cfg, w.entry
	if len(e) < 2*segmentSize {
		return q.invalid("has no Ethernet segment")
	}
	multi, sums, inline := e[3] == opMultiPacket, e[20], int(be.Uint16(e[28:]))
	switch {
	case e[3] != opSend && (!multi || cfg.NoMultiPacket || cfg.InlineL2):
		return q.invalid("has opcode %#x", e[3])
	case !zero(e[16:20]) || sums&0x0f != 0 || !zero(e[21:28]):
		return q.invalid("has reserved bits in its Ethernet segment")
	case sums != 0 && cfg.NoChecksums || sums&(sumInnerL3|sumInnerL4) != 0 && cfg.NoGRE:
		return q.invalid("asks for checksums %#x, which the card lacks", sums)
	case inlineAt+inline > len(e) || multi && (inline != 0 || len(e) == 2*segmentSize):
		return q.invalid("has %d inline bytes in %d", inline, len(e))
	}
	w.bytes = append(w.bytes, e[inlineAt:][:inline]...)
	for rest := e[roundUp(inlineAt+inline):]; len(rest) > 0; {
		data, size := []byte(nil), segmentSize
		if count := be.Uint32(rest); count&inlineSegment != 0 {
			count &^= inlineSegment
			if count == 0 || 4+int(count) > len(rest) {
				return q.invalid("has an inline segment of %d bytes in %d", count, len(rest))
			}
			data, size = rest[4:][:count], roundUp(4+int(count))
			q.cq.context.card.stats.InlineFrames += uint64(bit(multi, 1))
		} else if data = q.resolve(q.cq.context.card, rest, false); data == nil {
			return syndromeProtection
		}
		w.bytes = append(w.bytes, data...)
		rest = rest[size:]
		if multi {
			if syndrome := q.endFrame(w, 0, sums); syndrome != 0 {
				return syndrome
			}
		}
	}
	if multi {
		return 0
	}
	return q.endFrame(w, inline, sums)
}

func roundUp(n int) int { return (n + segmentSize - 1) &^ (segmentSize - 1) }

func (q *sendQueue) endFrame(w *wire, inline int, sums uint8) (syndrome uint8) {
	c, frame := q.cq.context.card, w.bytes[w.starts[len(w.starts)-1]:]
	header := ethernetSize
	for header+tagSize <= min(len(frame), ethernetSize+2*tagSize) && isTag(be.Uint16(frame[header-2:])) {
		header += tagSize
	}
	switch {
	case len(frame) < header || len(frame) > header+c.cfg.MTU:
		q.invalid("has a frame of %d bytes at an MTU of %d", len(frame), c.cfg.MTU)
		return syndromeLength
	case c.cfg.InlineL2 && inline < max(header, ethernetSize+tagSize):
		return q.invalid("has only %d bytes of its Ethernet header inline", inline)
	case sums != 0:
		c.offload(frame, sums)
	}
	w.bytes = append(w.bytes, make([]byte, max(0, minFrame-len(frame)))...)
	w.starts = append(w.starts, len(w.bytes))
	return 0
}
