// Package parity holds the software NIC to the answers of the real kernel, and
// checks the controls of the emulated card. Run it with test/vm/run.
package parity
