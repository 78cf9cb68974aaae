package mmio

import "sync/atomic"

// Neither amd64 nor the compiler moves a store before an earlier access to memory
// that it may alias, or a load before an atomic one. So these need no call.

// Publish stores value in a doorbell record, after all earlier loads and stores.
func Publish(record *uint32, value uint32) { *record = value }

// Load reads a word that the card writes, before all later loads.
func Load(word *uint32) uint32 { return atomic.LoadUint32(word) }
