package testutil

import "fmt"

// Numbered returns payloads that hold their numbers, in at least size digits.
func Numbered(first, count, size int) (payloads [][]byte) {
	for i := range count {
		payloads = append(payloads, fmt.Appendf(nil, "%0*d", size, first+i))
	}
	return payloads
}
