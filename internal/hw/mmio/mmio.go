// Package mmio holds every access whose order or width matters to a card.
//
// Three kinds of memory are shared with it:
//
//   - Rings and frames are ordinary memory, which the card reads and writes by
//     DMA. An entry's body may be read only after its owner byte.
//   - Doorbell records are ordinary memory too. They must be written after the
//     entries that they announce, and after the reads of those that they free.
//   - The UAR is a non-cached page of the card's registers. It takes single
//     8-byte stores, after the record, and must never be read.
//
// sync/atomic cannot do this. Its store is XCHG on amd64, which reads the
// device under a bus lock, and on arm64 it orders only against other CPUs.
package mmio

// Ring is Publish, followed by one 8-byte store of bell to a UAR register.
//
//go:noescape
func Ring(record *uint32, value uint32, register uintptr, bell uint64)

// Owned counts how many of the n 64-byte completion entries at cqes are valid
// and have the given owner bit, up to the first that is not. The bodies of
// those entries, and their packets, may be read once it returns.
func Owned(cqes uintptr, n int, owner uint32) int

// Prefetch starts loading the cache line at each address.
//
//go:noescape
func Prefetch(addrs []uintptr)
