// Package host follows the host's network configuration. One [Monitor] reads it,
// and everything else subscribes to that.
package host

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// A Source is where a monitor's facts come from: Linux, or the software NIC.
type Source interface {
	// Links lists the network interfaces.
	Links() ([]Link, error)
	// Watch calls notify after each change to one topic, until Close, which
	// waits for the calls in progress. A change with an Err means that the watch
	// has failed and must be replaced. Only a [Monitor] calls Watch.
	Watch(topic Topic, notify func(Change)) (io.Closer, error)
}

// Netlink is a netlink socket.
type Netlink = rtnl.Conn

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
	Parent   int  // the link under a VLAN, if it is in this network namespace
	Master   int  // the bond, bridge or Hyper-V interface above
	Standby  bool // a bond's port that must not send
	Foreign  bool // its parent, its peer or its tunnel's route is in another namespace

	// Addrs leaves out those that have not passed duplicate address detection.
	Addrs []netip.Prefix
	// Tentative holds those that it leaves out. A socket can bind to them in advance.
	Tentative []netip.Addr

	// RXQueues and TXQueues count the queues in use.
	RXQueues, TXQueues int

	VLAN         uint16
	VLANProtocol uint16 // the tag's EtherType
	VLANPriority uint8  // what the egress map makes of priority 0

	IPv6MTU  int
	HopLimit uint8

	// GRE holds the IFLA_GRE_* settings of a gre or ip6gre device. It is nil for others.
	GRE rtnl.Attrs
}

// ErrInUse means that another program has the traffic that a rule names.
var ErrInUse = errors.New("already taken")

// ErrNoLink is the error for an interface that does not exist.
var ErrNoLink = errors.New("no such interface")

// LinkByName finds an interface, or names those that exist.
func LinkByName(links []Link, name string) (Link, error) {
	var names []string
	for _, l := range links {
		if l.Name == name {
			return l, nil
		}
		names = append(names, l.Name)
	}
	return Link{}, fmt.Errorf("%w: %q; this host has %s", ErrNoLink, name, strings.Join(names, ", "))
}

// LinkByIndex finds an interface by its index.
func LinkByIndex(links []Link, index int) (Link, bool) {
	for _, l := range links {
		if l.Index == index {
			return l, true
		}
	}
	return Link{}, false
}
