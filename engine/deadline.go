package engine

import "time"

// A deadline is guarded by its connection's lock. Its timer only wakes waiters,
// who compare the time themselves, so one that fires late does no harm.
type deadline struct {
	at      time.Time
	timer   *time.Timer
	changed chan struct{} // made for those who wait on a channel
}

func (d *deadline) passed() bool { return !d.at.IsZero() && !time.Now().Before(d.at) }

func (d *deadline) reset(at time.Time, c *PacketConn) {
	d.at = at
	d.notify()
	switch {
	case at.IsZero() && d.timer != nil:
		d.timer.Stop()
	case at.IsZero():
	case d.timer == nil:
		d.timer = time.AfterFunc(time.Until(at), func() { c.update(func() { d.fired(c) }) })
	default:
		d.timer.Reset(time.Until(at))
	}
}

// fired waits on if the wall clock was set back in the meantime.
func (d *deadline) fired(c *PacketConn) {
	if d.notify(); !d.passed() {
		d.reset(d.at, c)
	}
}

func (d *deadline) notify() {
	if d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
}

// watch returns a channel that closes when the deadline passes or is moved.
func (d *deadline) watch() <-chan struct{} {
	if d.changed == nil {
		d.changed = make(chan struct{})
	}
	return d.changed
}
