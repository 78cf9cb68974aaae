package ring

import (
	"unsafe"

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
	dst4At uintptr // 0 for IPv6
	inGRE  uintptr // 1 if so: the outer header's sum must be checked
}

// newShape describes a datagram after the given bytes of tags and of GRE header.
func newShape(room, tags, gre int, v6 bool) shape {
	l := newLayout(tags, gre, v6)
	s := shape{wide: newProgram512(l, room), narrow: newProgram256(l, room), portAt: uintptr(l.udpAt + 2), inGRE: uintptr(min(gre, 1))}
	if !v6 {
		s.dst4At = uintptr(l.ipAt + 16)
	}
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
		gre: newShape(room, 0, packet.GRESize, false), keyedGRE: newShape(room, 0, packet.GRESize+4, false),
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
// come in long enough runs.
func (s *shapes) take(b *backend.Burst, rules *classify.Table, cqes []cqe, frames []uintptr) (taken int) {
	for run := shortestRun; run >= shortestRun && taken < len(cqes); taken += run {
		kind := s.guess(&cqes[taken], mem.At[[64]byte](frames[taken]))
		var bytes uint32
		var anyFlows, allFlows classify.Shortcut
		if ports, dst4 := rules.Quick[kind.inGRE&1], unsafe.SliceData(rules.Dst4); s.vectors == avx512 {
			run, bytes, anyFlows, allFlows = take512(kind, &cqes[taken], &frames[taken], &b.Descs[b.N], len(cqes)-taken, ports, dst4)
		} else {
			run, bytes, anyFlows, allFlows = take256(kind, &cqes[taken], &frames[taken], &b.Descs[b.N], len(cqes)-taken, ports, dst4)
		}
		addRun(b, run, uint64(bytes), anyFlows, allFlows)
	}
	return taken
}

// UsesVector reports whether the queue checks packets with vector instructions.
func (q *RX) UsesVector() bool { return q.shapes != nil }
