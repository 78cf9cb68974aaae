// Package drop lists the reasons under which lost packets are counted. Their
// names appear in statistics and metric labels, so they never change.
package drop

// A Reason says why a received packet was not delivered.
type Reason uint8

// The reasons. Those before FirstInEngine happen before a tile sees the packet.
const (
	None Reason = iota

	OutOfBuffer
	SocketBuffer
	XDPRing

	TooLong
	ReceiveError
	Truncated
	Malformed
	Fragment
	NotUDP
	BadIPChecksum
	BadUDPChecksum
	BadGREChecksum
	NoFlow
	HandlerPanic
	ReaderFull
	Shed

	numReasons

	FirstInEngine = TooLong
	// FirstInFlow and the reasons after it befall packets that a handler has been given.
	FirstInFlow = HandlerPanic
	NumInFlow   = numReasons - FirstInFlow
)

var names = [numReasons]string{
	None: "none", OutOfBuffer: "out_of_buffer", SocketBuffer: "socket_buffer", XDPRing: "xdp_ring",
	TooLong: "too_long", ReceiveError: "receive_error", Truncated: "truncated", Malformed: "malformed",
	Fragment: "fragment", NotUDP: "not_udp", BadIPChecksum: "bad_ip_checksum",
	BadUDPChecksum: "bad_udp_checksum", BadGREChecksum: "bad_gre_checksum",
	NoFlow: "no_flow", HandlerPanic: "handler_panic", ReaderFull: "reader_full", Shed: "shed",
}

func (r Reason) String() string { return names[r] }

// Counts holds a count for each reason.
type Counts [numReasons]uint64

// Add adds o to c.
func (c *Counts) Add(o *Counts) {
	for r, n := range o {
		c[r] += n
	}
}

// Named returns the counts, zeros included, by the names of their reasons.
func (c *Counts) Named() map[string]uint64 { return c.namedUpTo(numReasons) }

// NamedBeforeEngine is Named for the reasons before FirstInEngine.
func (c *Counts) NamedBeforeEngine() map[string]uint64 { return c.namedUpTo(FirstInEngine) }

func (c *Counts) namedUpTo(end Reason) map[string]uint64 {
	named := make(map[string]uint64, end)
	for r := None + 1; r < end; r++ {
		named[r.String()] = c[r]
	}
	return named
}

// FlowCounts holds a count for each reason from FirstInFlow on.
type FlowCounts [NumInFlow]uint64

// Named returns the counts, zeros included, by the names of their reasons.
func (c *FlowCounts) Named() map[string]uint64 {
	named := make(map[string]uint64, len(c))
	for i, n := range c {
		named[names[int(FirstInFlow)+i]] = n
	}
	return named
}
