package sendring

// An Account counts what became of one party's frames. Frames that are in
// neither count are still queued.
type Account struct{ Sent, Failed uint64 }

// A run is the frames from first to the next run's first, or else to Posted.
type run struct {
	first   uint32
	account *Account // or nil
}

// Charge has the frames that are posted from now on counted in a, or in no
// account if that is nil.
func (r *Ring) Charge(a *Account) {
	if a != r.charged {
		r.startRun(a)
	}
}

func (r *Ring) startRun(a *Account) {
	if r.runs == nil {
		// Each run but the first and the last has a frame in flight.
		r.runs = make([]run, 2*max(len(r.Frames), 2))
	}
	if r.firstRun == r.endRun {
		*r.run(r.endRun) = run{r.Done, nil}
		r.endRun++
	}
	if r.run(r.endRun-1).first == r.Posted { // it is empty
		r.endRun--
	}
	*r.run(r.endRun) = run{r.Posted, a}
	r.endRun++
	r.charged = a
	r.rowEnd = r.Posted
}

func (r *Ring) run(n uint32) *run { return &r.runs[n&uint32(len(r.runs)-1)] }

// Complete counts the frames from Done to end as sent, and frees them.
func (r *Ring) Complete(end uint32) {
	r.Sent += uint64(end - r.Done)
	r.retire(end, true)
}

// Fail counts the frames from Done to end as failed, and frees them.
func (r *Ring) Fail(end uint32) {
	r.Failed += uint64(end - r.Done)
	r.retire(end, false)
}

func (r *Ring) retire(end uint32, sent bool) {
	for r.firstRun != r.endRun && r.Done != end {
		account, n := r.run(r.firstRun).account, end-r.Done
		if next := r.firstRun + 1; next != r.endRun && r.run(next).first-r.Done <= n {
			n = r.run(next).first - r.Done
			r.run(r.firstRun).account = nil // for the collector
			r.firstRun = next
		}
		switch {
		case account == nil:
		case sent:
			account.Sent += uint64(n)
		default:
			account.Failed += uint64(n)
		}
		r.Done += n
	}
	r.Done = end
}
