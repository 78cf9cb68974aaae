package ring

import "github.com/millrace-io/millrace/internal/hw/simd"

const avx2 = 1

var widest = map[bool]int{true: avx2}[simd.AVX2]
