package nic

import "time"

const maxHeld = 64

// completeReceive writes a good receive CQE, compressed if the CQ asks for it.
func (d *Device) completeReceive(q *cq, e *cqe) {
	if !q.compress {
		d.complete(q, e)
		return
	}
	// A block ends where the ring does, which vectorized drivers rely on.
	wraps := (q.produced+uint32(len(q.held)))%(1<<q.logSize) == 0
	if wraps || len(q.held) == maxHeld || len(q.held) > 0 && q.shared(q.held[0]) != q.shared(*e) {
		d.releaseHeld(q)
	}
	if q.held = append(q.held, *e); len(q.held) == 1 {
		first := q.produced
		d.after(d.holdTime, func() {
			if q.produced == first { // else that block has gone already
				d.releaseHeld(q)
			}
		})
	}
}

// after runs f later, with the device locked.
func (d *Device) after(delay time.Duration, f func()) {
	time.AfterFunc(delay, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		f()
	})
}

// shared blanks the fields in which the CQEs of one block may differ.
func (q *cq) shared(e cqe) cqe {
	for _, f := range [][2]int{{cqeHash, 4}, {cqeChecksum, 2}, {cqeByteCount, 4}, {cqeTimestamp, 8}, {cqeCounter, 2}} {
		copy(e[f[0]:f[0]+f[1]], make([]byte, 8))
	}
	return e
}

// releaseHeld writes the held CQEs as one block, which takes as many slots as
// they would have: a title with their number, then arrays of eight mini CQEs in
// slots 1, 8, 16 and so on. The other slots keep their stale contents.
func (d *Device) releaseHeld(q *cq) {
	held := q.held
	q.held = nil
	if len(held) == 0 || !d.reserve(q, len(held)) {
		return
	}
	title := held[0]
	if len(held) > 1 {
		for i := range held {
			e := &held[i]
			mini := q.slot(q.produced + uint32(i&^7) + bit(i < 8))[i%8*8:]
			if q.miniFormat == 0 {
				copy(mini[:4], e[cqeHash:])
			} else {
				copy(mini[:2], e[cqeChecksum:])
				copy(mini[2:4], e[cqeCounter:])
			}
			copy(mini[4:8], e[cqeByteCount:])
		}
		be.PutUint32(title[cqeByteCount:], uint32(len(held)))
		title[cqeOpOwn] |= 3 << 2
		if q.ofProcess {
			d.compressed += len(held)
		}
	}
	q.put(&title, len(held))
	d.signalCQ(q)
}
