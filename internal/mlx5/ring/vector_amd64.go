package ring

import (
	"golang.org/x/sys/cpu"

	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/packet"
)

// hasVector holds from Intel's Ice Lake and AMD's Zen 4 on.
var hasVector = cpu.X86.HasAVX512VBMI && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VL

// For the assembly.
const (
	anyAddress = classify.AnyAddress
	flowMask   = classify.FlowMask
)

// takeVector describes up to n packets, until one is not of the shape or has no
// shortcut. It also returns their payload bytes, and their flows ORed and ANDed.
//
//go:noescape
func takeVector(s *shape, cqes *cqe, frames *uintptr, descs *packet.Desc, n int, ports *classify.Ports, dst4 *uint32) (taken int, bytes uint32, anyFlows, allFlows classify.Shortcut)
