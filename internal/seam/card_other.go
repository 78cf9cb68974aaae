//go:build !linux

package seam

// A Card is a software NIC, which runs only on Linux.
type Card interface{ Interface() string }
