package tap

import (
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const anyPort = -1

// A filter applies a tap's rule on one tile.
type filter struct {
	rule   *flow.Rule // nil takes everything
	table  *classify.Table
	port   int
	joined []byte
}

func newFilter(rule *flow.Rule, port int) *filter {
	f := &filter{rule: rule, port: port}
	if rule != nil {
		f.table = classify.New([]classify.Entry{{Rule: *rule}})
	}
	return f
}

// choose selects among the packets that a port, or the sockets, brought.
func (f *filter) choose(descs []packet.Desc, port int) (which kind.Selection) {
	for i := range descs {
		if f.rule == nil || f.cameByItsPort(&descs[i], port) && f.matches(&descs[i]) {
			which |= 1 << i
		}
	}
	return which
}

func (f *filter) cameByItsPort(d *packet.Desc, port int) bool {
	if arrival, known := d.Flags.Port(); known && port == loop.Sockets {
		port = arrival
	}
	return f.port == anyPort || f.port == port
}

// matches reads the frame afresh, as a flow may take for plain UDP what the rule
// takes for a tunnel, or the reverse.
func (f *filter) matches(d *packet.Desc) bool {
	if d.Encap == packet.Plain && d.UDPAt != 0 && f.rule.TunnelPort() != d.Dst().Port() {
		asOnAWire := *d // a socket's rule takes multicast only by naming the group
		asOnAWire.Flags = 0
		_, ok := f.table.FlowOf(&asOnAWire)
		return ok
	}
	frame := d.Bytes()
	if d.Encap == packet.Plain && d.UDPAt != 0 && d.Flags&packet.ViaKernel != 0 { // it may have been coalesced
		f.joined = append(append(f.joined[:0], d.Head()...), d.Tail()...)
		frame = f.joined
		header.ResizeReceived(frame[:len(d.Head())], int(d.PayloadLen))
	}
	var unused packet.Desc
	reason := f.table.Frame(frame, packet.TrustAll, &unused)
	return reason == drop.None || reason != drop.NoFlow && (f.table.MeantForFlow(frame, reason) || f.claimedBy(frame))
}

// claimedBy judges a broken datagram by its outer headers, if they show a port. That
// may be the port of the rule's tunnel, whose own headers are then past reading.
func (f *filter) claimedBy(frame []byte) bool {
	var h packet.Headers
	if h.Parse(frame) == drop.None {
		return false
	}
	outer := packet.Headers{Encap: packet.GRE, Inner: h.Outer} // ClaimedPort reads a tunnel's inner packet
	port, ok := outer.ClaimedPort(frame)
	if !ok {
		return false
	}
	_, ok = f.table.Find(&classify.Datagram{Src: h.Outer.Src(frame), Dst: h.Outer.Dst(frame), Port: port, VLAN: h.VLAN})
	return ok || port != 0 && port == f.rule.TunnelPort()
}
