package tiletest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/app/capture"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/internal/wire/reference"
	"github.com/millrace-io/millrace/tile"
)

// A Packet is a datagram for a handler, or one that it has sent. Every field may be
// left out.
type Packet struct {
	// Src defaults to 192.0.2.1:1000. Dst defaults to the first rule's address and
	// port, or else to 192.0.2.2:9000. Beside an IPv6 address they are 2001:db8::1 and ::2.
	Src, Dst netip.AddrPort
	// Payload is copied. One that no datagram could hold is dropped as "too_long".
	Payload []byte
	// Time defaults to that of the call to Deliver.
	Time time.Time
	// VLANs are the IDs in the frame's tags, outermost first.
	VLANs  []uint16
	Tunnel Tunnel
	// TTL defaults to 64. DSCP is from 0 to 63, and ECN from 0 to 3. In a tunnel they
	// are the inner header's. They are 0 in a packet that the handler has sent.
	TTL, DSCP, ECN uint8

	// Frame, if it is not nil, is a whole Ethernet frame, and only Time is used beside
	// it. Its checksums are not checked, as a sender's capture seldom has them right.
	Frame []byte
}

// A Tunnel is what a packet is wrapped in. The zero Tunnel is none.
type Tunnel struct {
	Encap tile.Encap
	// Src and Dst are the tunnel's ends, with the defaults of a packet's addresses.
	Src, Dst netip.Addr
	// Key is the ERSPAN session ID, the VNI or, unless it is 0, the GRE key.
	Key uint32
}

const (
	defaultSrcPort = 1000
	defaultDstPort = 9000
	maxDSCP        = 63
	maxECN         = 3
	maxVLAN        = 4095
	maxIPLength    = 0xffff
)

var tunnels = map[tile.Encap]reference.Tunnel{
	tile.EncapNone:        reference.None,
	tile.EncapGRE:         reference.GRE,
	tile.EncapGREEthernet: reference.GREEthernet,
	tile.EncapERSPAN:      reference.ERSPAN2,
	tile.EncapVXLAN:       reference.VXLAN,
	tile.EncapGeneve:      reference.Geneve,
}

// frame returns nil for a payload that is too long. Local is the default destination.
func (p *Packet) frame(local netip.AddrPort) ([]byte, error) {
	if p.Frame != nil {
		return p.Frame, nil
	}
	spec := reference.Spec{SrcMAC: net.HardwareAddr{2, 0, 0, 0, 0, 1}, DstMAC: net.HardwareAddr{2, 0, 0, 0, 0, 2}, VLANs: p.VLANs}
	src, dst, err := withDefaults(p.Src.Addr(), cmp.Or(p.Dst.Addr(), local.Addr()))
	if err != nil {
		return nil, err
	}
	spec.Src = netip.AddrPortFrom(src, portOf(p.Src, defaultSrcPort))
	spec.Dst = netip.AddrPortFrom(dst, portOf(p.Dst, cmp.Or(local.Port(), defaultDstPort)))
	if p.DSCP > maxDSCP || p.ECN > maxECN {
		return nil, fmt.Errorf("DSCP is %d and ECN is %d, but their limits are %d and %d", p.DSCP, p.ECN, maxDSCP, maxECN)
	}
	spec.TTL = p.TTL
	spec.Class = p.DSCP<<2 | p.ECN
	for _, id := range p.VLANs {
		if id > maxVLAN {
			return nil, fmt.Errorf("VLAN %d is over %d", id, maxVLAN)
		}
	}
	if p.Tunnel != (Tunnel{}) {
		if err := p.Tunnel.describe(&spec); err != nil {
			return nil, err
		}
	}
	if len(p.Payload) > maxPayload(spec) {
		return nil, nil
	}
	spec.Payload = p.Payload
	return spec.Build(), nil
}

func (t *Tunnel) describe(spec *reference.Spec) (err error) {
	spec.Tunnel = tunnels[t.Encap]
	if spec.Tunnel == reference.None {
		return errors.New("set Tunnel.Encap to a kind of tunnel, such as tile.EncapGRE")
	}
	if bits := packet.Tunnels[packet.Encap(t.Encap).Tunnel()].KeyBits; uint64(t.Key)>>bits != 0 {
		return fmt.Errorf("the key %d does not fit in the %d bits of %v", t.Key, bits, t.Encap)
	}
	spec.Key = t.Key
	spec.OuterSrc, spec.OuterDst, err = withDefaults(t.Src, t.Dst)
	return err
}

// maxPayload is what the length field of the outermost IP header has room for.
func maxPayload(spec reference.Spec) int {
	const probe = 64 // enough that the frame is not padded
	spec.Payload = make([]byte, probe)
	headers := len(spec.Build()) - probe - packet.EthernetSize - len(spec.VLANs)*packet.TagSize
	if cmp.Or(spec.OuterSrc, spec.Src.Addr()).Is6() {
		headers -= packet.IPv6Size // its length leaves its own header out
	}
	return maxIPLength - headers
}

func portOf(given netip.AddrPort, fallback uint16) uint16 {
	if given == (netip.AddrPort{}) {
		return fallback
	}
	return given.Port()
}

func withDefaults(src, dst netip.Addr) (_, _ netip.Addr, err error) {
	src, dst = src.Unmap(), dst.Unmap()
	network := "192.0.2."
	if src.Is6() || dst.Is6() {
		network = "2001:db8::"
	}
	if src.IsValid() && dst.IsValid() && src.Is4() != dst.Is4() {
		return src, dst, fmt.Errorf("the source %v and the destination %v are of different IP versions", src, dst)
	}
	return cmp.Or(src, netip.MustParseAddr(network+"1")), cmp.Or(dst, netip.MustParseAddr(network+"2")), nil
}

// ReadCapture returns the frames of a pcap or pcapng file, gzipped or not, with
// their times. It ends the test if it cannot read them all.
func ReadCapture(t testing.TB, path string) []Packet {
	t.Helper()
	packets, err := readCapture(path)
	if err != nil {
		t.Fatalf("tiletest: reading %s: %v", path, err)
	}
	return packets
}

func readCapture(path string) (packets []Packet, err error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	reader, err := capture.NewReader(bytes.NewReader(file))
	if err != nil {
		return nil, err
	}
	for {
		frame, at, err := reader.Next()
		if err == io.EOF {
			return packets, nil
		}
		if err != nil {
			return nil, fmt.Errorf("frame %d: %w", len(packets)+1, err)
		}
		packets = append(packets, Packet{Frame: append([]byte{}, frame...), Time: at})
	}
}
