package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A shape is one kind of packet that the vector path takes.
type shape struct {
	program program
	portAt  uintptr
	loop    vectorLoop

	layout classify.Layout
	// alike masks the bits of a frame that hold the port and the fields in decidedBy.
	alike     [classify.HeadSize]byte
	decidedBy classify.Fields
}

// A vectorLoop names the assembly for a shape.
type vectorLoop uint8

const (
	loopNear      vectorLoop = iota // the headers lie in the frame's first window
	loopIPv6                        // and in one that ends with UDP's
	loopGRE                         // two windows, and the outer header's sum and length
	loopUDPTunnel                   // three windows, and the outer datagram's length
)

// A lookahead has the vector path prefetch as it goes. With packet i it fetches
// completion i from cqes on, and frame i+aheadBy.
type lookahead struct {
	cqes   uintptr
	frames *[backend.BurstSize + aheadBy]uintptr
}

const aheadBy = backend.BurstSize

// lookaheadTo reads frames beyond their length, up to their capacity.
func lookaheadTo(cqes uintptr, frames []uintptr) lookahead {
	return lookahead{cqes, (*[len(idleFrames)]uintptr)(frames[:len(idleFrames)])}
}

// idleFrames stand in when there is nothing to prefetch. They all point at one line.
var idleFrames [backend.BurstSize + aheadBy]uintptr

func init() {
	for i := range idleFrames {
		idleFrames[i] = mem.AddrOf(&idleFrames)
	}
}

func newShape(l layout, room int) shape {
	s := shape{program: newProgram(l, room), portAt: uintptr(l.udpAt + 2)}
	switch {
	case l.overlay != flow.NoTunnel:
		s.loop = loopUDPTunnel
	case l.gre > 0:
		s.loop = loopGRE
	case l.v6:
		s.loop = loopIPv6
	}
	s.layout = l.fields()
	s.alike = s.layout.Mask(s.decidedBy)
	return s
}

type shapes struct {
	plain, tagged, plain6, tagged6, gre, keyedGRE shape
	vxlan, geneve, geneveIP                       shape

	ahead  lookahead
	steady *shape // of the last burst, if its packets were all alike
}

func newShapes(room int) *shapes {
	of := func(tags, gre int, v6 bool) shape { return newShape(newLayout(tags, gre, v6), room) }
	return &shapes{
		ahead: lookahead{frames: &idleFrames},
		plain: of(0, 0, false), tagged: of(packet.TagSize, 0, false),
		plain6: of(0, 0, true), tagged6: of(packet.TagSize, 0, true),
		gre: of(0, packet.GRESize, false), keyedGRE: of(0, packet.GRESize+greKeySize, false),
		vxlan:    newShape(newOverlayLayout(flow.VXLAN, true), room),
		geneve:   newShape(newOverlayLayout(flow.Geneve, true), room),
		geneveIP: newShape(newOverlayLayout(flow.Geneve, false), room),
	}
}

// guessOverlay returns the shape of a tunnel over UDP, set to the frame's port.
func (s *shapes) guessOverlay(rules *classify.Table, f *[64]byte) *shape {
	port := binary.BigEndian.Uint16(f[plainUDPAt+2:])
	var kind *shape
	switch {
	case f[overlayAt] == 0 && f[overlayAt+2] == packet.TypeEthernet>>8: // no VXLAN header starts so
		kind = &s.geneve
	case f[overlayAt] == 0:
		kind = &s.geneveIP
	case rules.Opens(port) == flow.VXLAN:
		kind = &s.vxlan
	default:
		return &s.plain
	}
	if kind.layout.OuterPort != port {
		kind.layout.OuterPort = port
		kind.program.fixed.set(fixedByte{inFrame(plainUDPAt + 2), 0xff, uint8(port >> 8)})
		kind.program.fixed.set(fixedByte{inFrame(plainUDPAt + 3), 0xff, uint8(port)})
	}
	return kind
}

// guess may be wrong, which costs only time: a shape checks everything.
func (s *shapes) guess(rules *classify.Table, e *cqe, f *[64]byte) *shape {
	switch {
	case e.tunnel&cqeTunnelled != 0 && f[plainIPAt+9] == packet.ProtoUDP:
		return s.guessOverlay(rules, f)
	case e.tunnel&cqeTunnelled != 0 && f[34] != 0:
		return &s.keyedGRE
	case e.tunnel&cqeTunnelled != 0:
		return &s.gre
	case f[12] == packet.TypeIPv4>>8:
		return &s.plain
	case f[12] == packet.TypeIPv6>>8:
		return &s.plain6
	case f[16] == packet.TypeIPv6>>8:
		return &s.tagged6
	}
	return &s.tagged
}

// shortestRun is the fewest packets that repay setting up the vector path.
const shortestRun = 3

// take is quick with vector instructions, for as long as packets of one shape
// come in long enough runs. It finds flows in two steps:
//
//   - It decides a run's first packet, and the assembly gives that flow to those
//     that are alike in the fields that decided it.
//   - The assembly gives the rest their ports' shortcuts. The classifier resolves
//     those that are not yet flows.
func (s *shapes) take(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) (taken int) {
	s.steady = nil
	for taken < len(cqes) {
		start := taken
		kind := s.guess(rules, &cqes[taken], mem.At[[64]byte](frames[taken]))
		ports := rules.PortsOf(&kind.layout)
		taken += s.takeAlike(b, rules, ports, kind, cqes, frames, taken)
		if taken-start == len(cqes) {
			s.steady = kind
		}
		if taken == start || taken == len(cqes) {
			break
		}
		described, bytes, anyFlows, allFlows := takeVector(kind, &s.ahead, &cqes[0], &frames[0], &b.Descs[b.N], taken, len(cqes), ports)
		if anyFlows < classify.Search {
			addRun(b, described, uint64(bytes), anyFlows, allFlows)
		} else if resolved := resolve(b, rules, kind, described, bytes); resolved < described {
			return taken + resolved
		}
		taken += described
		if taken-start < shortestRun {
			break
		}
	}
	return taken
}

// takeAlike takes packets for as long as the first one's rule is sure to be theirs.
func (s *shapes) takeAlike(b *backend.Burst, rules *classify.Table, ports *classify.Ports, kind *shape, cqes []cqe, frames []uintptr, from int) int {
	first := mem.At[[classify.HeadSize]byte](frames[from])
	id := ports.At(binary.BigEndian.Uint16(first[kind.portAt:]))
	var fields classify.Fields
	if id >= classify.Search {
		var ok bool
		if id, fields, ok = rules.Decide(&kind.layout, first[:]); !ok {
			return 0
		}
	}
	if fields != kind.decidedBy {
		kind.decidedBy = fields
		kind.alike = kind.layout.Mask(fields)
	}
	if kind.program.bias[laneFlow] != -id { // a store would delay the assembly's load
		kind.program.setConstant(laneFlow, id)
	}
	taken, bytes, _, _ := takeVector(kind, &s.ahead, &cqes[0], &frames[0], &b.Descs[b.N], from, len(cqes), nil)
	addRun(b, taken, uint64(bytes), id, id)
	return taken
}

// resolve adds described packets to b, up to the first that has no flow.
func resolve(b *backend.Burst, rules *classify.Table, kind *shape, described int, bytes uint32) int {
	descs := b.Descs[b.N:][:described]
	n, anyFlows, allFlows := rules.Resolve(&kind.layout, descs)
	for i := n; i < described; i++ {
		bytes -= uint32(descs[i].PayloadLen)
	}
	clear(descs[n:])
	addRun(b, n, uint64(bytes), anyFlows, allFlows)
	return n
}

// UsesVector reports whether the queue checks packets with vector instructions.
func (q *RX) UsesVector() bool { return q.shapes != nil }
