package tile

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/wire/header"
)

const minMTU = 68

// A DestinationConfig says where datagrams go, and how. Only Addr is needed.
type DestinationConfig struct {
	Addr netip.AddrPort
	// Source must be this host's. An address or port that is left out is the
	// flow's, as for [Batch.Send]. With 0.0.0.0 or ::, the route chooses.
	Source netip.AddrPort

	// BypassOnly keeps the destination's packets away from kernel sockets: Forward
	// leaves those that no send ring can take to its caller. The fields below need it.
	BypassOnly bool
	// KeepSource gives each forwarded datagram the address and port that it came
	// from. The route is still the one from this host.
	KeepSource bool
	// TTL is the route's if it is 0, which for multicast is 1.
	TTL uint8
	// DSCP is from 0 to 63. KeepDSCP gives each forwarded datagram its own instead.
	DSCP     uint8
	KeepDSCP bool
	// MTU, if it is set and less than the route's, bounds the IP packets. With it or
	// with KeepSource, routers may fragment forwarded IPv4, as no report of a
	// smaller MTU would take effect here.
	MTU int
	// Interface, if set, is the only one that the route may leave by.
	Interface string
}

// A Destination is an address whose route is looked up once, rather than for each
// call, and again when routes or neighbours change. Any number of handlers, on any
// tiles, may share it. It needs no closing.
type Destination struct{ inner send.Destination }

// NewDestination checks a configuration. The route is looked up on first use.
func NewDestination(c DestinationConfig) (*Destination, error) {
	c.Addr = netip.AddrPortFrom(c.Addr.Addr().Unmap(), c.Addr.Port())
	c.Source = netip.AddrPortFrom(c.Source.Addr().Unmap(), c.Source.Port())
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("destination %v: %w", c.Addr, err)
	}
	d := &Destination{send.Destination{
		Addr: c.Addr, Source: c.Source, Interface: c.Interface, MTU: c.MTU, TTL: c.TTL, DSCP: c.DSCP, BypassOnly: c.BypassOnly,
	}}
	if c.KeepSource {
		d.inner.Keep |= header.KeepSource
	}
	if c.KeepDSCP {
		d.inner.Keep |= header.KeepDSCP
	}
	if c.KeepSource || c.MTU != 0 {
		d.inner.Keep |= header.MayFragment
	}
	return d, nil
}

func (c *DestinationConfig) check() error {
	to, from := c.Addr.Addr(), c.Source.Addr()
	switch {
	case !to.IsValid() || to.IsUnspecified() || c.Addr.Port() == 0:
		return errors.New("set Addr to an address and a port")
	case from.IsValid() && !from.IsUnspecified() && from.Is4() != to.Is4():
		return fmt.Errorf("the source %v is of the other IP version", from)
	case from.IsMulticast():
		return fmt.Errorf("the source %v is a multicast group; give an address of this host", from)
	case c.MTU != 0 && c.MTU < minMTU:
		return fmt.Errorf("an MTU of %d is under %d, the least that IP allows", c.MTU, minMTU)
	case c.DSCP > 63:
		return fmt.Errorf("DSCP %d is over 63; for a TOS byte, divide by 4", c.DSCP)
	case c.DSCP != 0 && c.KeepDSCP:
		return errors.New("set DSCP or KeepDSCP, not both")
	case !c.BypassOnly && (c.KeepSource || c.TTL != 0 || c.DSCP != 0 || c.KeepDSCP || c.MTU != 0 || c.Interface != ""):
		return errors.New("the engine's sockets cannot apply KeepSource, TTL, DSCP, KeepDSCP, MTU or Interface; set BypassOnly")
	}
	return nil
}

// DestinationStats count each packet that was taken for a destination once. The
// packets that BypassOnly leaves to Forward's caller are in none of them.
type DestinationStats struct {
	// Sent counts those that a device has finished sending, or a kernel socket took.
	Sent    uint64
	Dropped uint64
	// Queued counts those that are not yet either.
	Queued uint64
}

// Stats returns the counts, which tiles publish each millisecond and as a flow
// closes. Any goroutine may call it.
func (d *Destination) Stats() DestinationStats { return DestinationStats(d.inner.Counts()) }
