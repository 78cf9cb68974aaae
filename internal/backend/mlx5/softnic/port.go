package softnic

import "time"

// ReadTimer implements [sys.Kernel]. A tick is a nanosecond since 1970.
func (c *Card) ReadTimer(uintptr) uint64 { return c.ticksAt(time.Now()) }

func (c *Card) ticksAt(t time.Time) uint64 { return uint64(t.UnixNano() + c.clockOffset.Load()) }

// SetClockOffset puts the card's clock so far ahead of the host's.
func (c *Card) SetClockOffset(d time.Duration) { c.clockOffset.Store(int64(d)) }

// Statistics implements [sys.Kernel]. A virtual function has no port of its own.
func (c *Card) Statistics(string) (map[string]uint64, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.enter(ReadStatistics); err != nil || c.cfg.Part == virtualPartID {
		return nil, err
	}
	return map[string]uint64{"rx_discards_phy": c.discards, "tx_pause_ctrl_phy": c.pauseSent, "rx_pause_ctrl_phy": c.pauseReceived}, nil
}

// SetPortCounts sets the port's own counters.
func (c *Card) SetPortCounts(discards, pauseSent, pauseReceived uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.discards = discards
	c.pauseSent = pauseSent
	c.pauseReceived = pauseReceived
}
