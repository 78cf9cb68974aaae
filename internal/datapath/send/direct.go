package send

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// This file is for a caller that chooses the way out and builds frames itself.

// Ring returns the first port's send ring, or nil. The next Flush sends what is posted to it.
func (s *Sender) Ring() *sendring.Ring {
	s.busy = true
	r := s.ports[0].ring
	if r != nil {
		r.Charge(nil)
	}
	return r
}

// Router returns the router of the first port, or nil.
func (s *Sender) Router() *route.Router { return s.ports[0].router }

// WaitForKernel makes Flush wait for room in a full socket, rather than drop.
func (s *Sender) WaitForKernel() {
	if s.kernel != nil {
		s.kernel.WaitWhenFull()
	}
}

// SendGRE sends a packet that starts at its GRE header through a raw socket.
func (s *Sender) SendGRE(local, remote netip.Addr, gre []byte) error {
	s.busy = true
	if s.kernel == nil {
		return s.counts.drop(Unreachable)
	}
	s.chargeKernel(nil)
	return s.kernelTook(s.kernel.SendGRE(local, remote, gre))
}
