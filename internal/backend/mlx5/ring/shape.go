package ring

import (
	"encoding/binary"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A vectorSet is the widest vector instructions that a path may use.
type vectorSet uint8

const (
	noVectors vectorSet = iota
	avx2
	avx512
)

// A shape is one kind of packet that the vector path takes.
type shape struct {
	wide   program512
	narrow program256

	portAt uintptr
	inGRE  uintptr // 1 if so: the outer header's sum must be checked

	layout classify.Layout
	// searched says that the port did not settle the last run. Only then does it
	// pay to look at a run's first packet before the assembly does.
	searched bool
	// alike masks the bits of a frame that hold the fields in decidedBy. They lie
	// in the 32 bytes from the EtherType on, or in the 32 that end with the port.
	alike     [classify.HeadSize]byte
	decidedBy classify.Fields
}

// newShape describes a datagram after the given bytes of tags and of GRE header.
func newShape(room, tags, gre int, v6 bool) shape {
	l := newLayout(tags, gre, v6)
	s := shape{wide: newProgram512(l, room), narrow: newProgram256(l, room), portAt: uintptr(l.udpAt + 2), inGRE: uintptr(min(gre, 1))}
	s.layout = l.fields()
	s.alike = s.layout.Mask(s.decidedBy)
	return s
}

type shapes struct {
	plain, tagged, plain6, tagged6, gre, keyedGRE shape

	vectors vectorSet
}

func newShapes(room int, vectors vectorSet) *shapes {
	return &shapes{
		plain: newShape(room, 0, 0, false), tagged: newShape(room, packet.TagSize, 0, false),
		plain6: newShape(room, 0, 0, true), tagged6: newShape(room, packet.TagSize, 0, true),
		gre: newShape(room, 0, packet.GRESize, false), keyedGRE: newShape(room, 0, packet.GRESize+greKeySize, false),
		vectors: vectors,
	}
}

// guess may be wrong, which costs only time: a shape checks everything.
func (s *shapes) guess(e *cqe, f *[64]byte) *shape {
	switch {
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
// come in long enough runs. It finds flows in three ways:
//
//   - Where the port tells the flow, the assembly reads it from classify.Ports.
//   - Otherwise the classifier decides a run's first packet, and the assembly
//     gives that flow to those that are alike in the fields that decided it.
//   - What is left gets its port's shortcut, which the classifier then resolves.
func (s *shapes) take(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) (taken int) {
	for taken < len(cqes) {
		start := taken
		first := mem.At[[classify.HeadSize]byte](frames[taken])
		kind := s.guess(&cqes[taken], (*[64]byte)(first[:]))
		ports := rules.Ports(kind.layout.Tunnel, kind.layout.V6)
		if kind.searched && ports.At(binary.BigEndian.Uint16(first[kind.portAt:])) >= classify.Search {
			taken += s.takeAlike(b, rules, kind, cqes[taken:], frames[taken:])
			if taken == start || taken == len(cqes) {
				break
			}
		}
		var described int
		var bytes uint32
		var anyFlows, allFlows uint16
		if s.vectors == avx512 {
			described, bytes, anyFlows, allFlows = take512(kind, &cqes[taken], &frames[taken], &b.Descs[b.N], len(cqes)-taken, ports, 0)
		} else {
			described, bytes, anyFlows, allFlows = take256(kind, &cqes[taken], &frames[taken], &b.Descs[b.N], len(cqes)-taken, ports, 0)
		}
		kind.searched = anyFlows >= classify.Search
		if !kind.searched {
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
func (s *shapes) takeAlike(b *backend.Burst, rules *classify.Table, kind *shape, cqes []cqe, frames []uintptr) (taken int) {
	id, fields, ok := rules.Decide(&kind.layout, mem.At[[classify.HeadSize]byte](frames[0])[:])
	if !ok {
		return 0
	}
	if fields != kind.decidedBy {
		kind.decidedBy = fields
		kind.alike = kind.layout.Mask(fields)
	}
	var bytes uint32
	if s.vectors == avx512 {
		taken, bytes, _, _ = take512(kind, &cqes[0], &frames[0], &b.Descs[b.N], len(cqes), nil, id)
	} else {
		taken, bytes, _, _ = take256(kind, &cqes[0], &frames[0], &b.Descs[b.N], len(cqes), nil, id)
	}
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
