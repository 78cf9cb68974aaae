package mmio

// Publish stores value in a doorbell record, after all earlier loads and stores.
//
//go:noescape
func Publish(record *uint32, value uint32)

// Load reads a word that the card writes, before all later loads.
//
//go:noescape
func Load(word *uint32) uint32
