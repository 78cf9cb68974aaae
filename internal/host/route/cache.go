package route

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/header"
)

const cacheSlots = 1024

// A Cache holds the headers of one goroutine's recent flows.
type Cache struct {
	router *Router
	last   *slot
	slots  [cacheSlots]slot
}

// A slot is an answer that holds for one epoch.
type slot struct {
	flow       flow // as the caller wrote it
	epoch      uint64
	answer     *header.Template // nil, or the address of template
	maxPayload int
	template   header.Template
}

// NewCache returns a cache for one tile.
func (r *Router) NewCache() *Cache {
	c := &Cache{router: r}
	c.last = &c.slots[0]
	return c
}

// Router returns the router whose answers the cache holds.
func (c *Cache) Router() *Router { return c.router }

// Lookup returns the headers for a datagram, valid until the next Lookup, or nil
// if the caller must send it through a kernel socket. It does not block. If
// src's address is zero or unspecified, the kernel's choice is used.
func (c *Cache) Lookup(src, dst netip.AddrPort) (t *header.Template, maxPayload int) {
	if s := c.last; s.flow.dst == dst && s.flow.src == src && s.epoch == c.router.epoch.Load() {
		return s.answer, s.maxPayload
	}
	return c.search(&flow{src, dst})
}

func (c *Cache) search(f *flow) (t *header.Template, maxPayload int) {
	s := &c.slots[c.router.table.hash(f)%cacheSlots]
	c.last = s
	// The epoch is read before the table, so no change is missed.
	if epoch := c.router.epoch.Load(); s.epoch != epoch || s.flow != *f {
		s.flow, s.epoch, s.answer, s.maxPayload = *f, epoch, nil, 0
		s.fill(c.router)
	}
	return s.answer, s.maxPayload
}

func (s *slot) fill(r *Router) {
	key := flowOf(s.flow.src, s.flow.dst)
	if !r.config.Load().portsMatter {
		key = key.withoutPorts()
	}
	e := r.table.setOf(&key).find(&key)
	if e == nil {
		select {
		case r.misses <- key:
		default: // it is asked for again in the next epoch
		}
		return
	}
	// Tiles share these words, so they write only what is new.
	if now := r.ticks.Load(); e.lastUsed.Load() != now {
		e.lastUsed.Store(now)
	}
	// A socket refuses port 0, and says why.
	if e.path == nil || s.flow.dst.Port() == 0 || r.closed.Load() {
		return
	}
	spec := e.path.spec
	if n := e.neighbour; n != nil {
		if !n.used.Load() {
			n.used.Store(true)
		}
		mac := n.mac.Load()
		if mac == nil {
			return
		}
		if n.nudge.Load() && n.nudge.Swap(false) {
			s.epoch = 0 // only this datagram takes the kernel's path
			return
		}
		spec.DstMAC = *mac
	}
	spec.Src, spec.Dst = netip.AddrPortFrom(spec.Src.Addr(), s.flow.src.Port()), netip.AddrPortFrom(spec.Dst.Addr(), s.flow.dst.Port())
	s.template.Set(&spec)
	s.answer, s.maxPayload = &s.template, e.path.maxPayload
}
