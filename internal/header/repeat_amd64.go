package header

import (
	"golang.org/x/sys/cpu"

	"github.com/millrace-io/millrace/internal/backend"
)

const cacheLine = 64

// hasVBMI leaves out the first processors with AVX-512, which slow down for it.
var hasVBMI, hasAVX2 = cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VBMI, cpu.X86.HasAVX2

// repeat is repeatInGo, with fewer stores for the smallest frames.
func repeat(first, stride uintptr, headerSize int, frames []backend.Outgoing, payloads [][]byte) int {
	size, described := int(frames[0].Len), &frames[:len(payloads)+1][0]
	switch length := size - headerSize; {
	case hasVBMI && size <= cacheLine:
		return repeatLine(first, stride, headerSize, length, (1<<length-1)<<headerSize, described, payloads)
	case hasAVX2 && headerSize <= cacheLine && length >= 16 && length <= 32:
		return repeatShort(first, stride, headerSize, length, described, payloads)
	}
	return repeatInGo(first, stride, headerSize, frames, payloads)
}

// repeatShort writes each frame's whole first line, and then the payload in two
// moves of 16 bytes.
//
//go:noescape
func repeatShort(first, stride uintptr, headerSize, length int, frames *backend.Outgoing, payloads [][]byte) int

// repeatLine writes each frame's whole first line. The mask has a bit for each
// byte of the payload's place in it.
//
//go:noescape
func repeatLine(first, stride uintptr, headerSize, length int, mask uint64, frames *backend.Outgoing, payloads [][]byte) int
