package send

import (
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// Routes finds the headers for a datagram, or nil if its port cannot send it.
type Routes interface {
	Lookup(src, dst netip.AddrPort) (t *header.Template, maxPayload int)
	Router() *route.Router
}

// A port is the way out through one of the engine's interfaces.
type port struct {
	own    *atomic.Pointer[header.Own]
	ring   *sendring.Ring // nil without a bypass device
	routes Routes         // nil if only replies use the ring
	router *route.Router  // that of routes
}

// noInterface stands in for the port of an engine that names none.
var noInterface atomic.Pointer[header.Own]

func init() { noInterface.Store(new(header.Own)) }

// SetRing moves a port to another ring, or to none. What the old one has not sent
// is counted as failed.
func (s *Sender) SetRing(port int, ring *sendring.Ring, routes Routes) {
	p := &s.ports[port]
	if old := p.ring; old != nil && old != ring {
		old.Reap()
		old.Flushed = old.Posted
		old.Fail(old.Posted)
		s.counts.addRing(port, old)
	}
	if ring == nil {
		routes = nil
	}
	p.ring, p.routes = ring, routes
	p.router = nil
	if routes != nil {
		p.router = routes.Router()
	}
	s.recent.forget()
	s.generation++
	s.routers = nil
	for i := range s.ports {
		if r := s.ports[i].router; r != nil {
			s.routers = append(s.routers, r)
		}
	}
}

// ownFacing returns the port that is on a peer's network, or else the first.
func (s *Sender) ownFacing(peer netip.Addr) *header.Own {
	for i := len(s.ports) - 1; i > 0; i-- {
		own := s.ports[i].own.Load()
		if slices.ContainsFunc(own.Addrs, func(p netip.Prefix) bool { return p.Contains(peer) }) {
			return own
		}
	}
	return s.ports[0].own.Load()
}
