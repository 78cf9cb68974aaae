// Package simd says which vector instructions the assembly may use.
package simd

import "golang.org/x/sys/cpu"

// Both are false on any processor but amd64.
var (
	AVX2 = cpu.X86.HasAVX2
	// AVX512 holds from Intel's Ice Lake and AMD's Zen 4 on. Asking for VBMI also
	// leaves out the first processors with AVX-512, which slow down for it.
	AVX512 = cpu.X86.HasAVX512VBMI && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512VL
)
