package header

import (
	"golang.org/x/sys/cpu"

	"github.com/millrace-io/millrace/internal/backend"
)

const cacheLine = 64

// hasVector leaves out the first processors with AVX-512, which slow down for it.
var hasVector = cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VBMI

// repeat is repeatInGo, with one store for each frame that fits a cache line.
func repeat(first, stride uintptr, headerSize int, frames []backend.Outgoing, payloads [][]byte) int {
	if frames[0].Len > cacheLine || !hasVector {
		return repeatInGo(first, stride, headerSize, frames, payloads)
	}
	length := int(frames[0].Len) - headerSize
	return repeatLine(first, stride, headerSize, length, (1<<length-1)<<headerSize, &frames[:len(payloads)+1][0], payloads)
}

// repeatLine writes each frame's whole first line. The mask has a bit for each
// byte of the payload's place in it.
//
//go:noescape
func repeatLine(first, stride uintptr, headerSize, length int, mask uint64, frames *backend.Outgoing, payloads [][]byte) int
