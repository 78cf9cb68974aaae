package ring

import (
	"golang.org/x/sys/cpu"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/packet"
)

var widest = func() vectorSet {
	switch x := &cpu.X86; {
	case x.HasAVX512VBMI && x.HasAVX512BW && x.HasAVX512VL: // from Intel's Ice Lake and AMD's Zen 4 on
		return avx512
	case x.HasAVX2:
		return avx2
	}
	return noVectors
}()

// For the assembly.
//
//nolint:unused // it reads them through go_asm.h
const (
	anyAddress = classify.AnyAddress
	flowMask   = classify.FlowMask
)

// take512 describes up to n packets, until one is not of the shape or has no
// shortcut. It also returns their payload bytes, and their flows ORed and ANDed.
//
//go:noescape
func take512(s *shape, cqes *cqe, frames *uintptr, descs *packet.Desc, n int, ports *classify.Ports, dst4 *uint32) (taken int, bytes uint32, anyFlows, allFlows classify.Shortcut)

// take256 is take512 with AVX2.
//
//go:noescape
func take256(s *shape, cqes *cqe, frames *uintptr, descs *packet.Desc, n int, ports *classify.Ports, dst4 *uint32) (taken int, bytes uint32, anyFlows, allFlows classify.Shortcut)

// point512 is point for a multiple of eight frames, with the first one's offload.
// It leaves the rest.
//
//go:noescape
func point512(segments *[2]uint64, frames *backend.Outgoing, n int, addr, stride uint64, lkey uint32) int

// point256 is point512 with AVX2, for a multiple of four.
//
//go:noescape
func point256(segments *[2]uint64, frames *backend.Outgoing, n int, addr, stride uint64, lkey uint32) int

//nolint:unused // point512 reads it
var pointTables = func() (t struct {
	sources [8][SegmentSize]byte
	steps   [8]uint64
}) {
	for i := range byte(8) {
		frame, addr := 8*i, 64+8*i
		t.sources[i] = [SegmentSize]byte{
			frame + 3, frame + 2, frame + 1, frame, frame + 7, frame + 6, frame + 5, frame + 4,
			addr + 7, addr + 6, addr + 5, addr + 4, addr + 3, addr + 2, addr + 1, addr,
		}
		t.steps[i] = uint64(i)
	}
	return t
}()
