package send

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

// This file is for a caller that chooses the way out and builds frames itself.

// Ring returns the send ring, or nil. The next Flush sends what is posted to it.
func (s *Sender) Ring() *sendring.Ring {
	s.busy = true
	return s.ring
}

// Router returns the router of the ring's port, or nil.
func (s *Sender) Router() *route.Router {
	if s.routes == nil {
		return nil
	}
	return s.routes.Router()
}

// WaitForKernel makes Flush wait for room in a full socket, rather than drop.
func (s *Sender) WaitForKernel() {
	if s.kernel != nil {
		s.kernel.Patient = true
	}
}

// SendGRE sends a packet that starts at its GRE header through a raw socket.
func (s *Sender) SendGRE(local, remote netip.Addr, gre []byte) error {
	if s.busy = true; s.kernel == nil {
		return s.counts.drop(Unreachable)
	}
	return s.kernelTook(s.kernel.SendGRE(local, remote, gre))
}
