package rdmanl

import (
	"fmt"

	"github.com/mdlayher/netlink"
)

func (p Port) encode(e *netlink.AttributeEncoder) {
	e.Uint32(attrDevIndex, p.DeviceIndex)
	e.Uint32(attrPortIndex, p.Number)
}

// PortCounters reads a port's default counter set, which is the one that counts
// the drops of work queues. It waits for firmware, so tiles must not call it.
func (c *Conn) PortCounters(p Port) (map[string]uint64, error) {
	replies, err := c.ask("reading the counters of "+p.Device, cmdStatGet, 0, p.encode)
	if err != nil {
		return nil, err
	}
	return replies[0].counters, nil
}

// A QPCounters is a counter set bound to one queue pair. It cannot see the
// drops of work queues, which belong to no queue pair.
type QPCounters struct {
	conn    *Conn
	port    Port
	qp, set uint32
}

// BindQP gives a queue pair a counter set of its own. It needs CAP_NET_ADMIN.
func (c *Conn) BindQP(p Port, qp uint32) (*QPCounters, error) {
	q := &QPCounters{conn: c, port: p, qp: qp}
	replies, err := c.ask("binding counters to a queue pair", cmdStatSet, 0, func(e *netlink.AttributeEncoder) {
		q.encode(e)
		e.Uint32(attrStatMode, modeManual)
		e.Uint32(attrQPNumber, qp)
	})
	if err != nil {
		return nil, err
	}
	q.set = replies[0].counterSet
	return q, nil
}

func (q *QPCounters) encode(e *netlink.AttributeEncoder) {
	q.port.encode(e)
	e.Uint32(attrStatRes, attrResQP)
}

// Read returns the set's counters by name.
func (q *QPCounters) Read() (map[string]uint64, error) {
	replies, err := q.conn.ask("reading a queue pair's counters", cmdStatGet, netlink.Dump, q.encode)
	if err != nil {
		return nil, err
	}
	for _, r := range replies {
		for _, set := range r.counterSets {
			if set.counterSet == q.set {
				return set.counters, nil
			}
		}
	}
	return nil, fmt.Errorf("counter set %d of %s is gone", q.set, q.port.Device)
}

// Unbind undoes BindQP.
func (q *QPCounters) Unbind() error {
	_, err := q.conn.ask("unbinding a queue pair's counters", cmdStatDel, 0, func(e *netlink.AttributeEncoder) {
		q.encode(e)
		e.Uint32(attrCounterSetID, q.set)
		e.Uint32(attrQPNumber, q.qp)
	})
	return err
}
