package output

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/flow"
)

// A feed says that one of a flow's outputs sends to another flow.
type feed struct{ output, to int }

func checkLoops(flows []FlowOutputs) error {
	feeds := findFeeds(flows)
	cleared := make([]bool, len(flows))
	var visit func(path []int) error
	visit = func(path []int) error {
		from := path[len(path)-1]
		if cleared[from] {
			return nil
		}
		for _, f := range feeds[from] {
			if start := slices.Index(path, f.to); start >= 0 {
				var names []string
				for _, i := range append(path[start:], f.to) {
					names = append(names, strconv.Quote(flows[i].Name))
				}
				return blame(flows, from, f.output, fmt.Errorf(
					"it would feed a flow back into itself, in the loop %s; send to another port, or narrow the rule to an address",
					strings.Join(names, " -> ")))
			}
			if err := visit(append(path, f.to)); err != nil {
				return err
			}
		}
		cleared[from] = true
		return nil
	}
	for i := range flows {
		if err := visit([]int{i}); err != nil {
			return err
		}
	}
	return nil
}

func findFeeds(flows []FlowOutputs) [][]feed {
	feeds, own := make([][]feed, len(flows)), ownAddresses()
	resolved := map[string][]netip.AddrPort{}
	for from := range flows {
		for o, s := range flows[from].Outputs {
			var addrs []netip.AddrPort
			for _, destination := range s.pool() {
				if _, done := resolved[destination]; !done {
					resolved[destination], _ = resolve(destination) // Open reports a name that has no address
				}
				addrs = append(addrs, resolved[destination]...)
			}
			sources := own
			if rule := flows[from].Rule; s.keepSource {
				if sources = nil; rule.Src.IsValid() && !rule.Everything {
					sources = []netip.Prefix{rule.Src}
				}
			}
			for to := range flows {
				if slices.ContainsFunc(addrs, func(dst netip.AddrPort) bool { return takes(flows[to].Rule, sources, dst, own) }) {
					feeds[from] = append(feeds[from], feed{o, to})
				}
			}
		}
	}
	return feeds
}

// takes reports whether a rule could match what this host sends to dst, from
// one of sources or, if that is nil, from any address. A rule's VLAN is no
// guard: what a host sends to itself arrives on the device that has the address.
func takes(r flow.Rule, sources []netip.Prefix, dst netip.AddrPort, own []netip.Prefix) bool {
	addr := dst.Addr()
	switch {
	case r.Tunnel != flow.NoTunnel, !r.AnyPort && r.Port != dst.Port(),
		r.Addr.IsValid() && r.Addr.Is4() != addr.Is4(),
		r.Src.IsValid() && (r.Src.Addr().Is4() != addr.Is4() || sources != nil && !slices.ContainsFunc(sources, r.Src.Overlaps)):
		return false
	case r.Addr.IsValid() && !r.Addr.IsUnspecified():
		return r.Addr == addr // if that is another host's, the mirror port brings it back
	}
	return addr.IsMulticast() || slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func ownAddresses() []netip.Prefix {
	own := []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8"), netip.MustParsePrefix("::1/128")}
	addrs, _ := net.InterfaceAddrs() // where that is forbidden, loopback is all that can be known
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, netip.PrefixFrom(p.Addr(), p.Addr().BitLen()))
		}
	}
	return own
}
