package stamp

// Ledger is the former name of Tracker.
type Ledger = Tracker

// Clerk is the former name of Recorder.
type Clerk struct {
	Ledger   *Tracker
	recorder Recorder
}

// Enter is Recorder.Record.
func (c *Clerk) Enter(payload []byte) (Stamp, bool) {
	c.recorder.Tracker = c.Ledger
	return c.recorder.Record(payload)
}

// Done is Recorder.Done.
func (c *Clerk) Done() { c.recorder.Done() }
