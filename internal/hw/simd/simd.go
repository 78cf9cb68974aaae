// Package simd says which vector instructions the assembly may use.
package simd

import "golang.org/x/sys/cpu"

// AVX2 is false on any processor but amd64.
var AVX2 = cpu.X86.HasAVX2
