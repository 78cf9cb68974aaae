//go:build !amd64

package ring

import (
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func takeVector(*shape, *lookahead, *cqe, *uintptr, *packet.Desc, int, int, *classify.Ports) (taken int, bytes uint32, anyFlows, allFlows uint16) {
	return 0, 0, 0, 0
}

func pointVector(*[2]uint64, *sendring.Outgoing, int, uint64, uint64, uint32) int { return 0 }
