//go:build !amd64

package classify

import "github.com/millrace-io/millrace/internal/wire/packet"

func resolveGroup4(descs []packet.Desc, addrsAt uintptr, mask uint64, s scope, pages []*hashPage) (n int, flows uint32) {
	return resolveGroup4InGo(descs, addrsAt, mask, s, pages)
}
