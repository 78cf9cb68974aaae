// Package host follows the host's network configuration. One [Monitor] reads it,
// and everything else subscribes to that.
package host

import (
	"errors"
	"io"
	"net/netip"

	"github.com/mdlayher/netlink"
)

// A Source is where a monitor's facts come from: Linux, or the software NIC.
type Source interface {
	// Links lists the network interfaces.
	Links() ([]Link, error)
	// WatchLinks calls changed, on a goroutine of its own, after each change
	// to what Links returns. Close waits for the call in progress.
	WatchLinks(changed func()) (io.Closer, error)
}

// Linux is the running kernel. It implements [Source].
type Linux struct{}

// Netlink is a netlink socket.
type Netlink interface {
	Execute(request netlink.Message) ([]netlink.Message, error)
	Close() error
}

// A Link is a network interface.
type Link struct {
	Index    int
	Name     string
	Kind     string // "vlan", "bond", "veth"; empty for hardware
	MAC      [6]byte
	MTU      int
	Up       bool
	Carrier  bool
	Ethernet bool
	Loopback bool
	Parent   int // the link under a VLAN
	Master   int // the bond, bridge or Hyper-V interface above
	VLAN     uint16
	Addrs    []netip.Prefix

	// RXQueues and TXQueues count the queues in use.
	RXQueues, TXQueues int
}

// ErrInUse means that another program has the traffic that a rule names.
var ErrInUse = errors.New("already taken")
