package packet

import "github.com/millrace-io/millrace/internal/hw/simd"

var hasVector = simd.AVX2

// sumVector adds up the 32-bit words of b, whose length is a multiple of 64 and
// not 0.
//
//go:noescape
func sumVector(b []byte) uint64
