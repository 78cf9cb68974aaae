package afxdp

import (
	"fmt"
	"math/rand/v2"

	"github.com/millrace-io/millrace/internal/backend"
)

var _ backend.Stamper = (*Device)(nil)

// StampArrivals implements [backend.Stamper].
func (d *Device) StampArrivals() {
	if d.filter == nil || d.stampKey != 0 {
		return
	}
	if err := d.filter.NoStamps; err != nil {
		d.warn(fmt.Sprintf("a packet's time is when its tile had it, as the kernel refused an XDP program that stamps arrivals (%v); it needs Linux 6.1 or later with the helper bpf_xdp_adjust_meta, and may need CAP_PERFMON", err))
		return
	}
	d.stampKey = rand.Uint64() | 1
	for _, s := range d.sockets {
		s.RX.ExpectStamps(d.stampKey)
	}
	d.filter.StampWith(d.stampKey)
}
