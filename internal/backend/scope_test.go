package backend

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/internal/host"
)

func TestTaggedAddressesAreThoseOnlyOnVLANs(t *testing.T) {
	addrs := func(texts ...string) (prefixes []netip.Prefix) {
		for _, text := range texts {
			prefixes = append(prefixes, netip.MustParsePrefix(text))
		}
		return prefixes
	}
	links := []host.Link{
		{Index: 1, Loopback: true, Addrs: addrs("198.18.9.9/32")},
		{Index: 2, Addrs: addrs("198.18.0.2/24", "fe80::2/64")},
		{Index: 3, Parent: 2, VLAN: 100, Addrs: addrs("198.18.100.2/24", "fe80::2/64")},
		{Index: 4, Parent: 2, VLAN: 7, Master: 5},
		{Index: 5, Addrs: addrs("198.18.7.2/24")},
	}
	s := NewScope(links, links[1], false)
	if got := fmt.Sprint(s.Tagged); got != "[198.18.7.2 198.18.100.2]" || !s.IsTagged(s.Tagged[1]) || s.IsTagged(s.Addrs[0]) {
		t.Errorf("of %v, these are tagged: %s", s.Addrs, got)
	}
	if tagged := NewScope(links, links[2], false).Tagged; tagged != nil {
		t.Errorf("a VLAN's own rules ask for its tag, yet these are tagged: %v", tagged)
	}
}
