// Package classify gives each received frame its verdict: a flow, or a reason
// for dropping it. Every back end uses it, so they all agree, and a device may
// steer more than the rules name.
package classify

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// MaxFlows bounds flow numbers.
const MaxFlows = 1 << 14

// An Entry is a rule and the number of its flow.
type Entry struct {
	Rule flow.Rule
	Flow uint16
}

// A Table is an unchanging set of rules that do not overlap.
type Table struct {
	// Quick settles most datagrams by port: [0] plain ones, [1] those in GRE.
	Quick [2]*Ports
	// Dst4 is, by flow, the address that a NeedsDst4 entry asks for, as it
	// reads from a header by a little-endian load.
	Dst4 []uint32

	entries       []Entry
	fallback      *Table
	byDestination map[destination][]Entry
	whole         [flow.ERSPAN + 1][]Entry
}

// Ports holds a Shortcut for each destination port.
type Ports [1 << 16]Shortcut

// A Shortcut names the one flow that a port's datagrams can belong to. It is 0
// where that takes the full search.
type Shortcut uint16

// The parts of a Shortcut.
const (
	FlowMask   Shortcut = MaxFlows - 1
	AnyAddress Shortcut = 1 << 15 // the flow takes them all
	NeedsDst4  Shortcut = 1 << 14 // it takes those to one IPv4 address
)

type destination struct {
	addr   netip.Addr // zero for any
	port   uint16     // 0 for any
	tunnel flow.Tunnel
}

var noPorts Ports

// New builds a table.
func New(entries []Entry) *Table {
	t := &Table{entries: slices.Clone(entries), Quick: [2]*Ports{&noPorts, &noPorts}, byDestination: map[destination][]Entry{}}
	for _, e := range entries {
		r := e.Rule
		if r.Everything {
			t.whole[r.Tunnel] = append(t.whole[r.Tunnel], e)
			continue
		}
		key := destination{port: r.Port, tunnel: r.Tunnel}
		if !r.Addr.IsUnspecified() {
			key.addr = r.Addr
		}
		unconditional := r.Tunnel != flow.ERSPAN && !r.Src.IsValid() && r.VLAN == 0 && !r.HasKey
		if unconditional {
			t.addShortcut(e, key.addr)
		}
		if !unconditional || r.Addr.IsValid() {
			t.byDestination[key] = append(t.byDestination[key], e)
		}
	}
	return t
}

// addShortcut needs no regard for other flows on the port: rules do not
// overlap, so a datagram that fits one fits no other.
func (t *Table) addShortcut(e Entry, addr netip.Addr) {
	s := Shortcut(e.Flow)
	switch {
	case !e.Rule.Addr.IsValid():
		s |= AnyAddress
	case addr.Is4():
		s |= NeedsDst4
		t.Dst4 = append(t.Dst4, make([]uint32, max(0, int(e.Flow)+1-len(t.Dst4)))...)
		t.Dst4[e.Flow] = binary.LittleEndian.Uint32(addr.AsSlice())
	default:
		return
	}
	if t.Quick[e.Rule.Tunnel] == &noPorts {
		t.Quick[e.Rule.Tunnel] = new(Ports)
	}
	ports := t.Quick[e.Rule.Tunnel]
	if !e.Rule.AnyPort {
		ports[e.Rule.Port] = s
		return
	}
	for port := range ports {
		ports[port] = s
	}
}

// A Datagram is what rules can ask about one.
type Datagram struct {
	Src, Dst netip.Addr
	Port     uint16
	Tunnel   flow.Tunnel
	VLAN     uint16
	Key      uint32
	HasKey   bool
}

// Find returns the flow that takes d.
func (t *Table) Find(d *Datagram) (id uint16, ok bool) {
	if id, ok = t.byPort(d.Tunnel, d.Port); ok {
		return id, true
	}
	for _, key := range [...]destination{
		{d.Dst, d.Port, d.Tunnel}, {netip.Addr{}, d.Port, d.Tunnel},
		{d.Dst, 0, d.Tunnel}, {netip.Addr{}, 0, d.Tunnel},
	} {
		if id, ok = first(t.byDestination[key], d); ok {
			break
		}
	}
	if !ok && t.fallback != nil {
		return t.fallback.Find(d)
	}
	return id, ok
}

// byPort finds a flow that asks for nothing else. Those are only in Quick.
func (t *Table) byPort(tunnel flow.Tunnel, port uint16) (id uint16, ok bool) {
	if tunnel == flow.ERSPAN {
		return 0, false
	}
	s := t.Quick[tunnel][port]
	return uint16(s & FlowMask), s&AnyAddress != 0
}

func first(entries []Entry, d *Datagram) (id uint16, ok bool) {
	for i := range entries {
		r := &entries[i].Rule
		if (!r.Addr.IsValid() || r.Addr.Is4() == d.Dst.Is4()) &&
			(!r.Src.IsValid() || r.Src.Contains(d.Src)) &&
			(r.VLAN == 0 || r.VLAN == d.VLAN) &&
			(!r.HasKey || d.HasKey && r.Key == d.Key) {
			return entries[i].Flow, true
		}
	}
	return 0, false
}

var tunnelOf = [...]flow.Tunnel{
	packet.Plain: flow.NoTunnel, packet.GRE: flow.GRE, packet.GREEthernet: flow.GRE, packet.ERSPAN: flow.ERSPAN,
}
