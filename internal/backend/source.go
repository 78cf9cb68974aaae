package backend

import (
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// SourceOf returns where a flow's datagrams come from. Routing picks the address
// unless the rule names one that a single host can have.
func SourceOf(r flow.Rule) netip.AddrPort {
	addr := Specific(r.Addr)
	if packet.MACFor(addr, [6]byte{}) != [6]byte{} {
		addr = netip.Addr{}
	}
	return netip.AddrPortFrom(addr, r.Port)
}
