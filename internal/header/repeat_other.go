//go:build !amd64

package header

func repeat(first, stride uintptr, headerSize, length int, payloads [][]byte) int {
	return repeatInGo(first, stride, headerSize, length, payloads)
}
