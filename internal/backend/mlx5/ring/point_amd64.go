package ring

import "github.com/millrace-io/millrace/internal/hw/sendring"

// putSegmentsVector is putSegments for a multiple of four frames, with the first
// one's offload. It leaves the rest. AVX-512 was no faster here.
//
//go:noescape
func putSegmentsVector(segments *[2]uint64, frames *sendring.Outgoing, buffers *uintptr, n int, lkey uint32) int
