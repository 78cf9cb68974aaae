//go:build !linux

package route

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// A Router serves send rings, which only Linux has. Elsewhere none is ever made.
type Router struct{}

// A Cache is likewise never made.
type Cache struct{}

// These have no routes.
func (*Router) Close() error     { return nil }
func (*Router) Epoch() uint64    { return 0 }
func (*Router) NewCache() *Cache { return nil }
func (*Cache) Router() *Router   { return nil }

func (*Router) Find(_, _ netip.AddrPort, _ string) (spec header.Spec, maxPayload int, state State) {
	return spec, 0, Unknown
}

func (*Cache) Lookup(_, _ netip.AddrPort) (t *header.Template, maxPayload int) { return nil, 0 }

// Own returns what replies need to know of the named interface.
func Own(links []host.Link, _, named string) *header.Own {
	link, _ := host.LinkByName(links, named) // a missing one has no addresses
	return &header.Own{MAC: link.MAC, MTU: link.MTU, Addrs: link.Addrs}
}
