package backend

import "github.com/millrace-io/millrace/flow"

// PortCounts are a port's own counters, since the device was opened. They cover
// all of the port's traffic, the kernel's too, so they are no part of the law of counts.
type PortCounts struct {
	// Discards are frames that the port lost before it looked at any rule.
	Discards uint64
	// PauseSent are pause frames with which the port asked its peer to slow down.
	PauseSent uint64
	// PauseReceived are those with which the peer asked the port.
	PauseReceived uint64
}

// A PortCounter is a Device that can read its port's own counters.
type PortCounter interface {
	// PortCounts returns false if the port has none, as a virtual function has
	// not. It waits for firmware, so no tile may call it.
	PortCounts() (counts PortCounts, ok bool)
}

// A MatchCounter is a Device whose card counts the packets that meet its rules.
type MatchCounter interface {
	// Matched returns how many packets the card took for these rules since they were
	// added, whether or not a queue had room. What several of them share counts once.
	// It returns false unless each was given to Add, and has counters that serve no
	// other rule. It waits for firmware, so no tile may call it.
	Matched(rules []flow.Rule) (packets uint64, ok bool)
}
