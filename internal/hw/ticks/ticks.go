// Package ticks reads the processor's counter, which costs a fraction of what
// the clock does and does not wait for earlier instructions.
package ticks

// Now returns the counter. Its rate is unknown, and it may jump when the thread
// moves to another processor, so use it only to share out a measured time.
func Now() uint64

// Brief returns a number of ticks that lasts a few microseconds.
func Brief() uint64
