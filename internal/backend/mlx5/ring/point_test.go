package ring

import (
	"slices"
	"testing"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/hw/simd"
)

func FuzzVectorSegmentsAgreeWithGo(f *testing.F) {
	for n := range 40 {
		f.Add(slices.Repeat([]byte{60, 0, 0, 0, 1, 9, byte(n), 9}, n+1), uint64(0x7f0102030400), uint32(0xa1b2c3d4), uint8(n*7))
	}
	f.Fuzz(func(t *testing.T, raw []byte, addr uint64, lkey uint32, odd uint8) {
		frames := make([]sendring.Outgoing, len(raw)/8+1)
		copy(mem.Cast[byte](frames), raw)
		if int(odd) < len(frames) {
			frames[odd].Offload++
		}
		var buffers []uintptr
		for i := range frames {
			buffers = append(buffers, uintptr(addr)+uintptr(i*i*1600))
		}
		want, got := make([][2]uint64, len(frames)), make([][2]uint64, len(frames))
		n, made := putSegments(want, frames, buffers, frames[0].Offload, lkey)&^3, 0
		if simd.AVX2 {
			made = putSegmentsVector(&got[0], &frames[0], &buffers[0], len(frames), lkey)
		} else {
			n = 0
		}
		clear(want[n:])
		if made != n || !slices.Equal(want, got) {
			t.Fatalf("%d segments %x, want %d: %x", made, got, n, want)
		}
	})
}
