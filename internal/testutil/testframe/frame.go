// Package testframe gives package reference's frames the test network's addresses.
package testframe

import (
	"cmp"
	"net"
	"net/netip"

	"github.com/millrace-io/millrace/internal/wire/reference"
)

// A Tunnel is a way of wrapping a datagram.
type Tunnel = reference.Tunnel

// The tunnels.
const (
	None            = reference.None
	GRE             = reference.GRE
	GREEthernet     = reference.GREEthernet
	ERSPAN1         = reference.ERSPAN1
	ERSPAN2         = reference.ERSPAN2
	ERSPAN3         = reference.ERSPAN3
	ERSPAN3Platform = reference.ERSPAN3Platform
	VXLAN           = reference.VXLAN
	Geneve          = reference.Geneve
	GeneveIP        = reference.GeneveIP
)

// The vendors' tags.
const (
	VNTag        = reference.VNTag
	CiscoTimeTag = reference.CiscoTimeTag
)

// A Spec describes a frame. Unset addresses are those of a frame from the test
// peer, 198.18.0.1:1000, to the test host, 198.18.0.2:9000.
type Spec reference.Spec

// Filled returns s with its defaults.
func (s Spec) Filled() Spec {
	peer, host := netip.MustParseAddr("198.18.0.1"), netip.MustParseAddr("198.18.0.2")
	peer6, host6 := netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2")
	ends := func(v6 bool) (src, dst netip.Addr) {
		if v6 {
			return peer6, host6
		}
		return peer, host
	}
	src, dst := ends(s.Src.Addr().Is6() || s.Dst.Addr().Is6())
	s.Src, s.Dst = cmp.Or(s.Src, netip.AddrPortFrom(src, 1000)), cmp.Or(s.Dst, netip.AddrPortFrom(dst, 9000))
	src, dst = ends(s.OuterSrc.Is6() || s.OuterDst.Is6())
	s.OuterSrc, s.OuterDst = cmp.Or(s.OuterSrc, src), cmp.Or(s.OuterDst, dst)
	if s.SrcMAC == nil {
		s.SrcMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}
	}
	if s.DstMAC == nil {
		s.DstMAC = net.HardwareAddr{2, 0, 0, 0, 0, 2}
	}
	return s
}

// Build returns the frame, with right checksums, padded to 60 bytes.
func (s Spec) Build() []byte { return reference.Spec(s.Filled()).Build() }
