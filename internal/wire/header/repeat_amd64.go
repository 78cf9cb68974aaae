package header

import (
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/hw/simd"
)

const cacheLine = 64

// repeat is repeatInGo, with fewer stores for the smallest frames.
func repeat(first, stride uintptr, headerSize int, frames []sendring.Outgoing, payloads [][]byte) int {
	size, described := int(frames[0].Len), &frames[:len(payloads)+1][0]
	length := size - headerSize
	switch {
	case !simd.AVX2 || headerSize > cacheLine || length < 16 || length > 32:
		return repeatInGo(first, stride, headerSize, frames, payloads)
	case simd.AVX512 && size <= cacheLine:
		return repeatLine(first, stride, headerSize, length, described, payloads)
	}
	return repeatShort(first, stride, headerSize, length, described, payloads)
}

// repeatShort writes each frame's whole first line, and then the payload in two
// moves of 16 bytes.
//
//go:noescape
func repeatShort(first, stride uintptr, headerSize, length int, frames *sendring.Outgoing, payloads [][]byte) int

// repeatLine is repeatShort with one store for a frame that fits a line. A masked
// load would be simpler, but one that reaches into an absent page costs as much as
// sixty frames.
//
//go:noescape
func repeatLine(first, stride uintptr, headerSize, length int, frames *sendring.Outgoing, payloads [][]byte) int

//nolint:unused // repeatLine reads it
var lineOffsets = func() (offsets [cacheLine]byte) {
	for i := range offsets {
		offsets[i] = byte(i)
	}
	return offsets
}()
