package header

import "golang.org/x/sys/cpu"

const line = 64

// repeat is repeatInGo, with one store for each frame that fits a cache line.
func repeat(first, stride uintptr, headerSize, length int, payloads [][]byte) int {
	if headerSize+length > line || !cpu.X86.HasAVX512BW || !cpu.X86.HasAVX512VBMI { // older processors slow down for it
		return repeatInGo(first, stride, headerSize, length, payloads)
	}
	return repeatLine(first, stride, headerSize, length, (1<<length-1)<<headerSize, payloads)
}

// repeatLine writes each frame's whole first line. The mask has a bit for each
// byte of the payload's place in it.
//
//go:noescape
func repeatLine(first, stride uintptr, headerSize, length int, mask uint64, payloads [][]byte) int
