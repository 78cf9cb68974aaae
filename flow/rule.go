// Package flow names the traffic that an engine takes from the network.
//
// The text form of a rule is
//
//	[TUNNEL/]udp:[ADDR:]PORT[,OPTION]...
//	TUNNEL[,OPTION]...
//
// where TUNNEL is gre, erspan, vxlan or geneve; PORT may be a range, as in
// 5000-5010, or *; and the options are src=PREFIX, vlan=N, key=N, port=N,
// if=NAME and tile=N. Case matters only in an interface's name.
package flow

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
)

// A Tunnel is the encapsulation that a rule looks inside.
type Tunnel uint8

// The tunnels. VXLAN and Geneve run over UDP, so a datagram is taken for one of
// them only where a rule names that tunnel on its port.
const (
	NoTunnel Tunnel = iota
	GRE             // GRE version 0 over IPv4 or IPv6, other than ERSPAN
	ERSPAN          // ERSPAN types I, II and III
	VXLAN           // RFC 7348
	Geneve          // RFC 8926
)

// tunnels holds what the text of a rule needs to know about each tunnel.
var tunnels = [...]struct {
	name    string
	port    uint16 // the usual outer port, if it runs over UDP
	keyName string
	maxKey  uint32
}{
	NoTunnel: {name: "none"},
	GRE:      {name: "gre", keyName: "GRE key", maxKey: 1<<32 - 1},
	ERSPAN:   {name: "erspan", keyName: "ERSPAN session ID", maxKey: 1<<10 - 1},
	VXLAN:    {name: "vxlan", port: 4789, keyName: "VNI", maxKey: 1<<24 - 1},
	Geneve:   {name: "geneve", port: 6081, keyName: "VNI", maxKey: 1<<24 - 1},
}

func (t Tunnel) known() bool { return int(t) < len(tunnels) }

// String returns "none", "gre", "erspan", "vxlan" or "geneve".
func (t Tunnel) String() string {
	if t.known() {
		return tunnels[t].name
	}
	return "tunnel(" + strconv.Itoa(int(t)) + ")"
}

// usualPort returns 0 for a tunnel that does not run over UDP.
func (t Tunnel) usualPort() uint16 {
	if t.known() {
		return tunnels[t].port
	}
	return 0
}

const (
	maxVLAN = 4094
	maxPort = 1<<16 - 1
	maxTile = 1<<16 - 1
)

// A Rule selects packets. Rules are comparable. The zero Rule is invalid, so
// that a forgotten one cannot take all of a host's traffic.
type Rule struct {
	Tunnel Tunnel

	// Everything takes all that the tunnel carries, UDP or not. Addr, Port,
	// LastPort and AnyPort must then be unset.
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

	// Key, if HasKey is set, is the GRE key, the ERSPAN session ID, or the VNI.
	Key    uint32
	HasKey bool

	// Interface, if set, is the one of the engine's interfaces on which packets
	// must arrive. Without it, the rule applies to all of them.
	Interface string

	// LastPort, if not 0, makes the rule take the ports from Port to LastPort.
	LastPort uint16

	// OuterPort is the UDP port on which VXLAN or Geneve arrives. If it is 0,
	// that is 4789 for VXLAN and 6081 for Geneve.
	OuterPort uint16

	// Tile, if HasTile is set, is the tile that gets all of the rule's packets.
	// It plays no part in which packets match.
	Tile    int
	HasTile bool
}

// Ports returns the first and last destination port that r takes. They are 0 and
// 65535 with AnyPort or Everything.
func (r Rule) Ports() (first, last uint16) {
	if r.Port == 0 {
		return 0, maxPort
	}
	return r.Port, max(r.Port, r.LastPort)
}

// TunnelPort returns the UDP port on which r's tunnel arrives, or 0 if it has no
// tunnel that runs over UDP.
func (r Rule) TunnelPort() uint16 { return cmp.Or(r.OuterPort, r.Tunnel.usualPort()) }

// Validate reports why r is not a usable rule, or nil.
func (r Rule) Validate() error {
	switch {
	case !r.Tunnel.known():
		return fmt.Errorf("unknown %v", r.Tunnel)
	case r.Everything && r.Tunnel == NoTunnel:
		return errors.New("only a tunnel can be taken whole; use udp:* for every port")
	case r.Everything && (r.Addr.IsValid() || r.Port != 0 || r.LastPort != 0 || r.AnyPort):
		return errors.New("a rule for a whole tunnel has no address or port")
	case !r.Everything && r.AnyPort == (r.Port != 0):
		return errors.New("give either a port from 1 to 65535, or * for any")
	case r.LastPort != 0 && (r.AnyPort || r.LastPort <= r.Port):
		return errors.New("a range of ports runs from the lower to the higher, as in udp:5000-5010")
	case r.OuterPort != 0 && r.Tunnel.usualPort() == 0:
		return errors.New("port= is the outer port of vxlan or geneve, as in vxlan,port=8472")
	case r.Tile < 0 || r.Tile > maxTile:
		return fmt.Errorf("tile= must be from 0 to %d", maxTile)
	case !r.HasTile && r.Tile != 0:
		return errors.New("a Tile needs HasTile")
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
	case r.HasKey && r.Key > tunnels[r.Tunnel].maxKey:
		return fmt.Errorf("key= is the %s, from 0 to %d", tunnels[r.Tunnel].keyName, tunnels[r.Tunnel].maxKey)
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

// Overlaps reports whether some packet could match both r and o. A rule for VXLAN
// or Geneve overlaps one that takes its outer port as plain UDP.
func (r Rule) Overlaps(o Rule) bool {
	switch {
	case r.Interface != "" && o.Interface != "" && r.Interface != o.Interface,
		r.VLAN != 0 && o.VLAN != 0 && r.VLAN != o.VLAN,
		r.HasKey && o.HasKey && r.Key != o.Key: // VXLAN and Geneve keep the VNI in the same place
		return false
	case r.Tunnel != o.Tunnel:
		return r.overUDP() && o.overUDP() && r.outerDatagram().meets(o.outerDatagram())
	case r.TunnelPort() != o.TunnelPort():
		return false
	case r.Everything != o.Everything:
		return true // their src= options speak of different headers
	}
	return r.meets(o)
}

func (r Rule) overUDP() bool { return r.Tunnel == NoTunnel || r.TunnelPort() != 0 }

// outerDatagram returns what r asks of a frame's first IP and UDP headers.
func (r Rule) outerDatagram() Rule {
	switch {
	case r.Tunnel == NoTunnel:
		return r
	case r.Everything:
		return Rule{Port: r.TunnelPort(), Src: r.Src}
	}
	return Rule{Port: r.TunnelPort()}
}

// meets is Overlaps for addresses and ports alone.
func (r Rule) meets(o Rule) bool {
	first, last := r.Ports()
	otherFirst, otherLast := o.Ports()
	switch {
	case last < otherFirst || otherLast < first,
		r.Src.IsValid() && o.Src.IsValid() && !r.Src.Overlaps(o.Src),
		r.family() != 0 && o.family() != 0 && r.family() != o.family():
		return false
	}
	return isAny(r.Addr) || isAny(o.Addr) || r.Addr == o.Addr
}

func isAny(a netip.Addr) bool { return !a.IsValid() || a.IsUnspecified() }

// family returns the bit length of the rule's addresses, or 0 for both kinds.
func (r Rule) family() int { return max(r.Addr.BitLen(), r.Src.Addr().BitLen()) }
