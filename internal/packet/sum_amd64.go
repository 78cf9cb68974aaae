package packet

import "golang.org/x/sys/cpu"

var hasVector = cpu.X86.HasAVX2

// sumVector adds up the 32-bit words of b, whose length is a multiple of 64 and
// not 0.
//
//go:noescape
func sumVector(b []byte) uint64
