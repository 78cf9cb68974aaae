//go:build !linux

package affinity

import (
	"errors"
	"fmt"
	"runtime"
)

var errNoPinning = fmt.Errorf("pinning tiles to CPUs on %s: %w; leave the CPUs unset", runtime.GOOS, errors.ErrUnsupported)

// Only Linux pins threads.
func Allowed() ([]int, error) { return nil, errNoPinning }
func Pin(int) error           { return errNoPinning }
func Check([]int) error       { return errNoPinning }
func OnMainThread() bool      { return false }

// ThreadID tells the caller from all other goroutines. No system call does that
// everywhere, so it is the number in the goroutine's stack trace.
func ThreadID() int64 {
	trace := make([]byte, 64)
	var id int64
	_, _ = fmt.Sscanf(string(trace[:runtime.Stack(trace, false)]), "goroutine %d", &id)
	return id
}
