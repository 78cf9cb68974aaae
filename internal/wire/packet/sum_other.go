//go:build !amd64

package packet

const hasVector = false

func sumVector([]byte) uint64 { return 0 }
