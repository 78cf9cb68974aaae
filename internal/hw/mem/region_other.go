//go:build !linux

package mem

// System stands for the operating system's memory.
type System struct{}

// A Region is zeroed memory. Here it is on the Go heap, which does not move what it
// holds, so its addresses last as long as the Region does.
type Region struct{ Bytes []byte }

// Map returns a region.
func Map(_ System, size int) (*Region, error) { return &Region{make([]byte, size)}, nil }

// Close leaves the memory to the collector.
func (*Region) Close() error { return nil }
