package header

import (
	"unsafe"

	"golang.org/x/sys/cpu"

	"github.com/millrace-io/millrace/internal/hw/simd"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var canRewrite = simd.AVX2 && cpu.X86.HasBMI1 && cpu.X86.HasBMI2

// rewriteFrames writes the headers of the run's next packets, of which there must be
// one, until one does not suit. It returns how many it wrote, and updates Left.
//
//go:noescape
func rewriteFrames(w *rewrite, job *rewriteJob) int

// What the assembly needs to know of other packages.
//
//nolint:unused
const (
	descPayloadAt  = unsafe.Offsetof(packet.Desc{}.PayloadAt)
	descPayloadLen = unsafe.Offsetof(packet.Desc{}.PayloadLen)
	descIPAt       = unsafe.Offsetof(packet.Desc{}.IPAt)
	descFlags      = unsafe.Offsetof(packet.Desc{}.Flags)
	viaKernelFlag  = packet.ViaKernel
	keptFlag       = packet.Kept
)

// Spending a Desc is an AND with the first of these, and an OR with the second.
//
//nolint:unused // rewriteFrames reads it
var spending = func() (masks [2]packet.Desc) {
	masks[0] = packet.Desc{Stamp: 1<<64 - 1, Flow: 1<<16 - 1, Flags: 1<<8 - 1}
	Spend(&masks[1])
	return masks
}()
