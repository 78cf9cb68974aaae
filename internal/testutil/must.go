package testutil

import (
	"testing"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// Must returns v, and panics if err is not nil.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Mapped returns memory outside the Go heap, which lasts until the test ends.
func Mapped(t testing.TB, size int) []byte {
	t.Helper()
	region, err := mem.Map(mem.System{}, size)
	Check(t, err)
	t.Cleanup(func() { region.Close() })
	return region.Bytes
}

// Monitor returns a monitor of the test's network namespace, until the test ends.
func Monitor(t testing.TB) *host.Monitor {
	m := host.NewMonitor(host.Linux{})
	t.Cleanup(func() { m.Close() })
	return m
}
