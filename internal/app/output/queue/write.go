package queue

// A ParallelWriter can share the work of several chunks among threads.
type ParallelWriter[N any] interface {
	Writer[N]
	// Capacity returns how many chunks the next WriteAll may be given.
	Capacity() int
	// WriteAll stands for a Write of each chunk, in order.
	WriteAll(chunks []*Chunk[N], counts *Counts) error
}

// wake is called by each handler, but only one uses the channel, and only if the
// writer has nothing to do.
func (q *Queue[N]) wake() {
	if q.idle.Load() && q.idle.CompareAndSwap(true, false) {
		signal(q.work)
	}
}

func (q *Queue[N]) run() {
	defer close(q.done)
	q.writer.Start()
	for {
		closing := q.closing.Load() // read first, so that a last look follows it
		switch {
		case q.gather():
			q.idle.Store(false)
			q.write()
		case closing:
			q.closeErr = q.writer.Close()
			return
		case q.idle.Load():
			<-q.work
		default:
			q.idle.Store(true) // and look again, as no handler that came earlier has seen it
		}
	}
}

// gather takes the next chunks, from each ring in turn, and reports whether there are any.
func (q *Queue[N]) gather() bool {
	q.mu.Lock()
	rings, abandoned := q.rings, q.abandoned
	q.mu.Unlock()
	q.taken = q.taken[:0]
	q.takenFrom = q.takenFrom[:0]
	capacity := 1
	if q.parallel != nil {
		capacity = q.parallel.Capacity()
	}
	for empty := 0; !abandoned && empty < len(rings) && len(q.taken) < capacity; {
		q.turn = (q.turn + 1) % len(rings)
		c := rings[q.turn].take()
		if c == nil {
			empty++
			continue
		}
		empty = 0
		q.taken = append(q.taken, c)
		q.takenFrom = append(q.takenFrom, rings[q.turn])
	}
	return len(q.taken) > 0
}

func (q *Queue[N]) write() {
	q.chunkCounts = Counts{}
	records := 0
	for _, c := range q.taken {
		records += c.Len()
	}
	switch {
	case records == 0:
	case len(q.taken) == 1:
		q.losses.report(q.writer.Write(q.taken[0], &q.chunkCounts))
	default:
		q.losses.report(q.parallel.WriteAll(q.taken, &q.chunkCounts))
	}
	for i, c := range q.taken {
		q.takenFrom[i].recycle(c)
	}
	q.finish(records)
}

// finish counts records that were written, unless Close has counted them as lost.
func (q *Queue[N]) finish(records int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.abandoned {
		return
	}
	q.finished += uint64(records)
	for why := range reasonNames {
		q.counts[why] += q.chunkCounts[why]
	}
}
