package gen

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/gen/stamp"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Limits.
const (
	MaxRate  = uint64(time.Second) // one a nanosecond
	MaxFlows = classify.MaxFlows

	maxIPPacket = 0xffff
)

// Config describes the packets.
type Config struct {
	Engine engine.Config
	To     netip.AddrPort
	// From is the source address; by default the kernel's choice.
	From netip.Addr
	// Tunnel is what to wrap the datagrams in, if its Kind is set.
	Tunnel Tunnel
	// Flows is the number of source ports; by default one for each tile.
	Flows int
	// Size is the bytes of payload, unless IMIX is set.
	Size int
	IMIX bool
	// Echo says that the peer answers, so that a run waits for its replies.
	Echo bool
}

// A Tunnel is GRE, VXLAN or Geneve to one far end.
type Tunnel struct {
	Kind   flow.Tunnel
	Remote netip.Addr
	Port   uint16 // of VXLAN or Geneve; 0 for the usual one
	Key    uint32 // the GRE key or the VNI
	HasKey bool
	// MAC is the destination of the frames in VXLAN or Geneve; by default broadcast.
	MAC [6]byte
}

// rule returns what takes the datagrams that come back in the tunnel, less their address and port.
func (t *Tunnel) rule() flow.Rule { return flow.Rule{Tunnel: t.Kind, OuterPort: t.Port} }

func (t *Tunnel) validate() error {
	whole := t.rule()
	whole.Everything = true
	whole.Key, whole.HasKey = t.Key, t.HasKey
	switch {
	case t.Kind == flow.NoTunnel:
		return nil
	case !t.Remote.IsValid() || t.Remote.IsUnspecified():
		return invalid("the tunnel's far end cannot be %v", t.Remote)
	}
	if err := whole.Validate(); err != nil {
		return invalid("%v", err)
	}
	return nil
}

// headers returns the tunnel's headers from a local address, less the outer source port.
func (t *Tunnel) headers(local netip.Addr) header.Tunnel {
	h := header.Tunnel{Local: local, Remote: t.Remote, Key: t.Key, HasKey: t.HasKey}
	if port := t.rule().TunnelPort(); port != 0 {
		// The source is locally administered, and tells one generator's host from another's.
		b := local.As16()
		h.Overlay = header.Overlay{Kind: t.Kind, DstPort: port, SrcMAC: [6]byte{2, 'm', b[12], b[13], b[14], b[15]}}
		h.Overlay.DstMAC = cmp.Or(t.MAC, [6]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
	}
	return h
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", engine.ErrConfig, fmt.Sprintf(format, args...))
}

func (c *Config) validate() error {
	to := c.To.Addr()
	spec := header.Spec{Dst: c.To, Tunnel: c.Tunnel.headers(netip.Addr{})}
	switch most := spec.MaxPayload(maxIPPacket); {
	case !to.IsValid() || to.IsUnspecified() || c.To.Port() == 0:
		return invalid("the target %v needs an address and a port from 1 to 65535", c.To)
	case c.From.IsValid() && (c.From.Is4() != to.Is4() || c.From.IsUnspecified() || c.From.IsMulticast()):
		return invalid("the source %v must be a unicast address of the same IP version as the target", c.From)
	case c.Flows < 0 || c.Flows > MaxFlows:
		return invalid("flows is %d and must be from 1 to %d", c.Flows, MaxFlows)
	case c.Size < 0 || c.Size > most:
		return invalid("size is %d and must be from 0 to %d bytes of payload", c.Size, most)
	case c.Echo && !c.IMIX && c.Size < stamp.Size:
		return invalid("size is %d, but replies can be matched only from %d bytes up", c.Size, stamp.Size)
	}
	return c.Tunnel.validate()
}

// nextAddress returns the destination in the outermost IP header.
func (c *Config) nextAddress() netip.Addr { return cmp.Or(c.Tunnel.Remote, c.To.Addr()) }

// addresses returns the headers, less the link layer and the source port.
func (c *Config) addresses() (spec header.Spec, err error) {
	from := c.From
	if c.Tunnel.Kind == flow.NoTunnel {
		from, err = sourceFor(c.To.Addr(), from)
		return header.Spec{Src: netip.AddrPortFrom(from, 0), Dst: c.To}, err
	}
	local, err := sourceFor(c.Tunnel.Remote, netip.Addr{})
	if err != nil {
		return spec, err
	}
	if !from.IsValid() && local.Is4() == c.To.Addr().Is4() {
		from = local
	} else if !from.IsValid() {
		if from, err = sourceFor(c.To.Addr(), from); err != nil {
			return spec, fmt.Errorf("choosing the source inside the tunnel: %w; name one with --from", err)
		}
	}
	return header.Spec{Src: netip.AddrPortFrom(from, 0), Dst: c.To, Tunnel: c.Tunnel.headers(local)}, nil
}

// sourceFor asks the kernel by connecting a socket, which sends nothing.
func sourceFor(dst, wanted netip.Addr) (netip.Addr, error) {
	var local *net.UDPAddr
	if wanted.IsValid() {
		local = net.UDPAddrFromAddrPort(netip.AddrPortFrom(wanted, 0))
	}
	const anyPort = 9
	conn, err := net.DialUDP("udp", local, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, anyPort)))
	if op, ok := err.(*net.OpError); ok && wanted.IsValid() {
		return wanted, fmt.Errorf("cannot reach %v from %v, which must be an address of this host: %w", dst, wanted, op.Err)
	} else if ok {
		return wanted, fmt.Errorf("no route to %v: %w", dst, op.Err)
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone(""), nil
}

// imix is the simple IMIX, as IP packets: frames of 64, 594 and 1518 bytes, 7 to 4 to 1.
var imix = [...]int{46, 576, 46, 46, 576, 46, 1500, 46, 576, 46, 46, 576}

// sizes returns the payload sizes to go round. Those of IMIX give way to the
// stamp and to the MTU.
func (c *Config) sizes(spec *header.Spec, maxPayload int) (sizes []int, err error) {
	sizes = []int{c.Size}
	if c.IMIX {
		sizes = nil
		for _, size := range imix {
			sizes = append(sizes, max(min(spec.MaxPayload(size), maxPayload), stamp.Size))
		}
	}
	if sizes[0] > maxPayload {
		return nil, fmt.Errorf("a payload of %d bytes does not fit in a frame, which holds %d; lower the size, raise the MTU, or use the socket back end, which fragments", sizes[0], maxPayload)
	}
	return sizes, nil
}

// tunnelAt returns where the tunnel's own header starts in an untagged frame.
func tunnelAt(t *header.Tunnel) int {
	at := packet.EthernetSize + packet.IPv6Size
	if t.Remote.Is4() {
		at = packet.EthernetSize + packet.IPv4Size
	}
	if t.OverUDP() {
		at += packet.UDPSize
	}
	return at
}
