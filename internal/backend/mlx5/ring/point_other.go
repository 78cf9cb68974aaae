//go:build !amd64

package ring

import "github.com/millrace-io/millrace/internal/hw/sendring"

func putSegmentsVector(*[2]uint64, *sendring.Outgoing, *uintptr, int, uint32) int { return 0 }
