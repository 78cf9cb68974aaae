// Package flow names the traffic that an engine takes from the network.
//
// The text form of a rule is
//
//	[gre/|erspan/]udp:[ADDR:]PORT[,OPTION]...
//	gre[,OPTION]...
//	erspan[,OPTION]...
//
// where PORT may be *, and the options are src=PREFIX, vlan=N, key=N and
// if=NAME. Case matters only in an interface's name.
package flow

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
)

// A Tunnel is the encapsulation that a rule looks inside.
type Tunnel uint8

// The tunnels. No packet is in two of them.
const (
	NoTunnel Tunnel = iota
	GRE             // GRE version 0 over IPv4 or IPv6, other than ERSPAN
	ERSPAN          // ERSPAN types I, II and III
)

// String returns "none", "gre" or "erspan".
func (t Tunnel) String() string {
	switch t {
	case NoTunnel:
		return "none"
	case GRE:
		return "gre"
	case ERSPAN:
		return "erspan"
	}
	return "tunnel(" + strconv.Itoa(int(t)) + ")"
}

const maxVLAN = 4094

// A Rule selects packets. Rules are comparable. The zero Rule is invalid, so
// that a forgotten one cannot take all of a host's traffic.
type Rule struct {
	Tunnel Tunnel

	// Everything takes all that the tunnel carries, UDP or not. Addr, Port
	// and AnyPort must then be unset.
	Everything bool

	// Addr is the datagram's destination. The zero Addr is any address;
	// 0.0.0.0 and :: are any address of that family.
	Addr netip.Addr

	// Port is the datagram's destination port, unless AnyPort is set.
	Port    uint16
	AnyPort bool

	// Src, if valid, holds the datagram's source. With Everything it holds
	// the tunnel's remote end.
	Src netip.Prefix

	// VLAN, if not 0, is the frame's first VLAN tag. Without it, tagged and
	// untagged frames match alike.
	VLAN uint16

	// Key, if HasKey is set, is the GRE key or the ERSPAN session ID.
	Key    uint32
	HasKey bool

	// Interface, if set, is the one of the engine's interfaces on which packets
	// must arrive. Without it, the rule applies to all of them.
	Interface string
}

// Validate reports why r is not a usable rule, or nil.
func (r Rule) Validate() error {
	const maxSession = 1023
	switch {
	case r.Tunnel > ERSPAN:
		return fmt.Errorf("unknown %v", r.Tunnel)
	case r.Everything && r.Tunnel == NoTunnel:
		return errors.New("only a tunnel can be taken whole; use udp:* for every port")
	case r.Everything && (r.Addr.IsValid() || r.Port != 0 || r.AnyPort):
		return errors.New("a rule for a whole tunnel has no address or port")
	case !r.Everything && r.AnyPort == (r.Port != 0):
		return errors.New("give either a port from 1 to 65535, or * for any")
	case r.Addr.Zone() != "":
		return errors.New("an address takes no %zone; the engine's interface is its zone")
	case r.Addr.Is4In6() || r.Src.Addr().Is4In6():
		return errors.New("write IPv4 addresses without ::ffff: before them")
	case r.Src != r.Src.Masked():
		return fmt.Errorf("src=%v has bits set beyond its length; use %v", r.Src, r.Src.Masked())
	case r.Addr.IsValid() && r.Src.IsValid() && r.Addr.Is4() != r.Src.Addr().Is4():
		return errors.New("the address and src= must both be IPv4 or both IPv6")
	case r.VLAN > maxVLAN:
		return fmt.Errorf("vlan= must be from 1 to %d", maxVLAN)
	case r.HasKey && r.Tunnel == NoTunnel:
		return errors.New("key= needs a tunnel, as in gre/udp:9000,key=7")
	case r.HasKey && r.Tunnel == ERSPAN && r.Key > maxSession:
		return fmt.Errorf("an ERSPAN key= is the session ID, from 0 to %d", maxSession)
	case !r.HasKey && r.Key != 0:
		return errors.New("a Key needs HasKey")
	case r.Interface != "":
		return validateInterface(r.Interface)
	}
	return nil
}

// validateInterface follows the kernel's dev_valid_name. It also allows a slash,
// for softnic/0, and refuses a comma, which would end the option.
func validateInterface(name string) error {
	const maxName = 15
	const latin1Space = 0xa0 // a space to the kernel, even within a UTF-8 sequence
	switch {
	case len(name) > maxName:
		return fmt.Errorf("if=%q is too long; an interface's name has at most %d bytes", name, maxName)
	case name == "" || name == "." || name == "..":
		return fmt.Errorf("if=%q must name an interface, as in if=eth0", name)
	case strings.ContainsAny(name, ":,\x00"), strings.ContainsFunc(name, unicode.IsSpace), strings.IndexByte(name, latin1Space) >= 0:
		return fmt.Errorf("if=%q must name one interface, with no space, colon or comma", name)
	}
	return nil
}

// Overlaps reports whether some packet could match both r and o.
func (r Rule) Overlaps(o Rule) bool {
	switch {
	case r.Tunnel != o.Tunnel,
		r.Interface != "" && o.Interface != "" && r.Interface != o.Interface,
		r.VLAN != 0 && o.VLAN != 0 && r.VLAN != o.VLAN,
		r.HasKey && o.HasKey && r.Key != o.Key:
		return false
	case r.Everything != o.Everything:
		return true // their src= options speak of different headers
	case r.Port != 0 && o.Port != 0 && r.Port != o.Port,
		r.Src.IsValid() && o.Src.IsValid() && !r.Src.Overlaps(o.Src),
		r.family() != 0 && o.family() != 0 && r.family() != o.family():
		return false
	}
	return isAny(r.Addr) || isAny(o.Addr) || r.Addr == o.Addr
}

func isAny(a netip.Addr) bool { return !a.IsValid() || a.IsUnspecified() }

// family returns the bit length of the rule's addresses, or 0 for both kinds.
func (r Rule) family() int { return max(r.Addr.BitLen(), r.Src.Addr().BitLen()) }
