// Package cache makes memory cold, as DMA leaves it on a processor whose devices
// do not write to its cache.
package cache

// Evict starts writing back and dropping the cache lines of size bytes at addr.
func Evict(addr uintptr, size int)

// Wait returns once every earlier Evict has finished.
func Wait()
