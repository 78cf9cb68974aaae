//go:build linux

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
	return c.search(&flow{src: src, dst: dst})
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
	switch spec, maxPayload, state := r.Find(s.flow.src, s.flow.dst, ""); state {
	case Ready:
		s.template.Set(&spec)
		s.answer, s.maxPayload = &s.template, maxPayload
	case Confirming:
		s.epoch = 0 // only this datagram takes the kernel's path
	}
}

// Epoch returns a number that rises whenever Find may have another answer. It
// also rises twice a second, since only what is asked for again is kept fresh.
func (r *Router) Epoch() uint64 { return r.epoch.Load() }

// Find returns a flow's headers if the state is Ready. If link is set, the flow
// must leave by that interface. It does not block, and any goroutine may call it.
func (r *Router) Find(src, dst netip.AddrPort, link string) (spec header.Spec, maxPayload int, state State) {
	key := flowOf(src, dst)
	key.link = link
	if !r.config.Load().portsMatter {
		key = key.withoutPorts()
	}
	e := r.table.setOf(&key).find(&key)
	if e == nil {
		select {
		case r.misses <- key:
		default: // it is asked for again in the next epoch
		}
		return spec, 0, Unknown
	}
	// Tiles share these words, so they write only what is new.
	if now := r.ticks.Load(); e.lastUsed.Load() != now {
		e.lastUsed.Store(now)
	}
	// A socket refuses port 0, and says why.
	if e.path == nil || dst.Port() == 0 || r.closed.Load() {
		return spec, 0, Unknown
	}
	spec = e.path.spec
	if n := e.neighbour; n != nil {
		if !n.used.Load() {
			n.used.Store(true)
		}
		mac := n.mac.Load()
		switch {
		case mac == nil && n.dead.Load():
			return spec, 0, Dead
		case mac == nil:
			return spec, 0, Unknown
		case n.nudge.Load() && n.nudge.Swap(false):
			return spec, 0, Confirming
		}
		spec.DstMAC = *mac
	}
	spec.Src = netip.AddrPortFrom(spec.Src.Addr(), src.Port())
	spec.Dst = netip.AddrPortFrom(spec.Dst.Addr(), dst.Port())
	return spec, e.path.maxPayload, Ready
}
