package tile

import (
	"time"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Kept is a packet that any goroutine may use until it is released, even
// after its engine has closed.
type Kept struct {
	Packet
	pool   *mem.Pool
	ticket mem.Ticket
}

// Time returns what [Batch.Time] gave for the packet.
func (k *Kept) Time() time.Time { return time.Unix(0, int64(k.desc.Stamp)) }

// Release gives kept packets back, from any goroutine. It takes a lock for each
// run of packets from one queue, so release many at once. Releasing a zero Kept,
// or a packet for the second time, does nothing.
func Release(packets ...Kept) {
	for len(packets) > 0 {
		pool, n := packets[0].pool, 1
		for n < len(packets) && packets[n].pool == pool {
			n++
		}
		if pool != nil {
			pool.Release(n, func(i int) mem.Ticket { return packets[i].ticket })
		}
		packets = packets[n:]
	}
}
