//go:build !amd64

package header

import "github.com/millrace-io/millrace/internal/backend"

func repeat(first, stride uintptr, headerSize int, frames []backend.Outgoing, payloads [][]byte) int {
	return repeatInGo(first, stride, headerSize, frames, payloads)
}
