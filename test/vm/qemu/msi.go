package qemu

import (
	"fmt"
	"io"
)

// MSI returns a function that raises a message-signalled interrupt. The proxy
// has no such message, so the write to the APIC goes through a qtest socket.
func MSI(qtest io.ReadWriter) func(addr uint64, data uint32) {
	queue := make(chan string, 1024)
	go func() { _, _ = io.Copy(io.Discard, qtest) }() // an "OK" for each write
	go func() {
		for line := range queue {
			_, _ = io.WriteString(qtest, line) // fails only once QEMU has gone
		}
	}()
	return func(addr uint64, data uint32) {
		queue <- fmt.Sprintf("writel %#x %#x\n", addr, data)
	}
}
