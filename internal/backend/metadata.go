package backend

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// MetadataSockets are Sockets that can tell more of a datagram than its addresses.
type MetadataSockets interface {
	// AskForMetadata gives packets their true time, TTL, class and link from now on.
	AskForMetadata() error
}

// A Stamper is a Device that notes when packets arrive only if it is asked.
type Stamper interface {
	// StampArrivals gives packets their own time from now on, or adds a warning to
	// Info. It can be repeated.
	StampArrivals()
}

// A MarkingSender is a KernelSender that can choose more than addresses.
type MarkingSender interface {
	SendMarked(src, dst netip.AddrPort, payload []byte, marks packet.Marks) error
}
