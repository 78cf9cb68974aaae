package classify

import (
	"cmp"

	"github.com/millrace-io/millrace/flow"
)

// MoreSpecific compares two rules that overlap, by the order in the package's
// comment. It is positive if a takes the packets that both match, negative if b
// does, and 0 only if they match the same packets.
func MoreSpecific(a, b flow.Rule) int {
	x, y := Lower(a), Lower(b)
	return cmp.Or(
		compareBools(a.Tunnel != flow.NoTunnel, b.Tunnel != flow.NoTunnel),
		cmp.Compare(b.Tunnel, a.Tunnel),
		compareBools(!a.Everything, !b.Everything),
		y.ports().compare(x.ports()),
		cmp.Compare(x.class(), y.class()),
		compareBools(a.Interface != "", b.Interface != ""),
	)
}

func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}
