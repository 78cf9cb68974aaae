//go:build vm

package parity

import (
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"

	"github.com/millrace-io/millrace/internal/backend/mlx5/rdmanl"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
)

// The guest has one device, which has not been bound again.
var firstPort = rdmanl.Port{Device: "mlx5_0", Number: 1}

// statistics takes a queue pair's counter set through its life.
func statistics(s *side, label string, qp uint32) {
	conn := testutil.Must(rdmanl.Dial(s))
	defer conn.Close()
	ports, err := conn.Ports()
	s.record(label+": ports", fmt.Sprint(len(ports), " ", outcome(err)))
	node, err := conn.Node(firstPort)
	s.record(label+": node", fmt.Sprintf("%+v %s", node, outcome(err)))
	counters, err := conn.PortCounters(firstPort)
	_, found := counters["out_of_buffer"]
	s.record(label+": port counters", fmt.Sprint(found, " ", outcome(err)))
	set, err := conn.BindQP(firstPort, qp)
	if s.note(label+": binding", err); err != nil {
		return
	}
	s.note(label+": binding again", errorOf(conn.BindQP(firstPort, qp)))
	counters, err = set.Read()
	_, found = counters["out_of_buffer"]
	s.record(label+": bound counters", fmt.Sprint(found, " ", outcome(err)))
	s.note(label+": unbinding", set.Unbind())
	s.note(label+": unbinding again", set.Unbind())
}

// A spoiler sends changed copies of each request before the request itself.
type spoiler struct {
	host.Netlink
	side *side
}

func (n spoiler) Execute(m netlink.Message) ([]netlink.Message, error) {
	attrs := testutil.Must(netlink.UnmarshalAttributes(m.Data))
	try := func(name string, attrs []netlink.Attribute) {
		question := fmt.Sprintf("netlink %#x flags %#x: %s", uint16(m.Header.Type), uint16(m.Header.Flags), name)
		if unasked.MatchString(question) {
			return
		}
		// A socket for each, so that an odd reply cannot confuse the next.
		socket := testutil.Must(n.side.DialRDMA())
		defer socket.Close()
		replies, err := socket.Execute(netlink.Message{Header: m.Header, Data: testutil.Must(netlink.MarshalAttributes(attrs))})
		n.side.record(question, fmt.Sprint(outcome(err), " ", len(replies)))
	}
	for i, a := range attrs {
		try(fmt.Sprint("without attribute ", a.Type), slices.Delete(slices.Clone(attrs), i, i+1))
		changed := slices.Clone(attrs)
		changed[i] = netlink.Attribute{Type: a.Type, Data: []byte("bad\x00")}
		try(fmt.Sprint("wrong attribute ", a.Type), changed)
		changed[i] = netlink.Attribute{Type: a.Type, Data: []byte{1}}
		try(fmt.Sprint("short attribute ", a.Type), changed)
	}
	return n.Netlink.Execute(m)
}

func rdmaNetlink(x *fixture) {
	qp := testutil.Must(x.CreateSendQP(x.ring(2), x.pd, x.cq, x.uar))
	testutil.Check(x.t, x.StartQP(qp))
	statistics(x.side, "netlink", qp.Number)
	statistics(x.side, "netlink, with no such queue pair", 0xffff)

	conn := rdmanl.Conn{Netlink: spoiler{testutil.Must(x.DialRDMA()), x.side}}
	defer conn.Close()
	testutil.Must(conn.Ports())
	testutil.Must(conn.Node(firstPort))
	testutil.Must(conn.PortCounters(firstPort))
	set, err := conn.BindQP(firstPort, qp.Number)
	if x.note("netlink: binding after bad requests", err); err == nil {
		x.note("netlink: reading after bad requests", errorOf(set.Read()))
		x.note("netlink: unbinding after bad requests", set.Unbind())
	}
}
