package mlx5

import (
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host"
)

// physicalCounters follows the counters of the port itself, or of each port of a
// hardware bond. Only the kernel's Ethernet driver can read them.
type physicalCounters struct {
	last  map[int]backend.PortCounts // by interface index
	total backend.PortCounts
	alarm backend.CounterAlarm
}

func (d *Device) openPhysicalCounters() error {
	d.physical.last = map[int]backend.PortCounts{}
	for _, port := range d.card.Ports {
		counts, ok, err := d.readPort(port)
		if err != nil {
			d.warn("the port's own discards and pause frames are not counted: %v", err)
		} else if ok {
			d.physical.last[port.Index] = counts
		}
	}
	d.feature("port_counters", len(d.physical.last) > 0)
	return nil
}

// ReadPort returns a port's counters since the card started. It returns false for a
// port that the host does not own, such as a virtual function's.
func ReadPort(k sys.Kernel, netdev string) (counts backend.PortCounts, ok bool, err error) {
	statistics, err := k.Statistics(netdev)
	counts.Discards, ok = statistics["rx_discards_phy"]
	counts.PauseSent = statistics["tx_pause_ctrl_phy"]
	counts.PauseReceived = statistics["rx_pause_ctrl_phy"]
	return counts, ok, err
}

func (d *Device) readPort(port host.Link) (counts backend.PortCounts, ok bool, err error) {
	if d.cfg.Host != nil { // the port may have been renamed
		if now, found := host.LinkByIndex(d.cfg.Host.Links(), port.Index); found {
			port = now
		}
	}
	return ReadPort(d.kernel, port.Name)
}

// PortCounts implements [backend.PortCounter]. After a failed read it returns
// the old counts, and the next read makes up for it.
func (d *Device) PortCounts() (backend.PortCounts, bool) {
	p := &d.physical
	var failure error
	for _, port := range d.card.Ports {
		last, followed := p.last[port.Index]
		if !followed {
			continue
		}
		now, ok, err := d.readPort(port)
		if err != nil {
			failure = err
		}
		if !ok {
			continue
		}
		p.total.Discards += rise(last.Discards, now.Discards)
		p.total.PauseSent += rise(last.PauseSent, now.PauseSent)
		p.total.PauseReceived += rise(last.PauseReceived, now.PauseReceived)
		p.last[port.Index] = now
	}
	p.alarm.Note(failure, d.cfg.Report)
	return p.total, len(p.last) > 0
}

// rise takes a counter that has fallen to have been cleared.
func rise(last, now uint64) uint64 {
	if now < last {
		return now
	}
	return now - last
}
