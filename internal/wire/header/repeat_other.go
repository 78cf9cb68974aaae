//go:build !amd64

package header

import "github.com/millrace-io/millrace/internal/hw/sendring"

func repeat(first, stride uintptr, headerSize int, frames []sendring.Outgoing, payloads [][]byte) int {
	return repeatInGo(first, stride, headerSize, frames, payloads)
}
