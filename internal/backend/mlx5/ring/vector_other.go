//go:build !amd64

package ring

import (
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func takeVector(*shape, *lookahead, *cqe, *uintptr, *packet.Desc, int, int, *classify.Ports) (taken int, bytes uint32, anyFlows, allFlows uint16) {
	return 0, 0, 0, 0
}
