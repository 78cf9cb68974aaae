package testutil

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// NoLeaks fails the test if it ends with more goroutines or descriptors than it
// has now. Such a test must not be parallel.
func NoLeaks(t testing.TB) {
	t.Helper()
	time.AfterFunc(time.Hour, func() {}).Stop() // starts the runtime's poller, which has descriptors
	goroutines, before := goleak.IgnoreCurrent(), descriptors()
	t.Cleanup(func() {
		goleak.VerifyNone(t, goroutines)
		for _, d := range descriptors() {
			if !slices.Contains(before, d) {
				t.Errorf("leaked descriptor %s", d)
			}
		}
	})
}

func descriptors() (open []string) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, e := range entries {
		// A finished command's pidfd waits for a finalizer.
		if target, err := os.Readlink("/proc/self/fd/" + e.Name()); err == nil && !strings.Contains(target, "pidfd") {
			open = append(open, e.Name()+" -> "+target)
		}
	}
	return open
}
