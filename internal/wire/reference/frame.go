// Package reference builds frames with gopacket. The self-test and the tests use
// it to judge our parser, our header writer and a card on frames that none of
// them wrote. It allocates freely, and is not for the data path.
package reference

import (
	"net"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// A Tunnel is a way of wrapping a datagram.
type Tunnel int

// The tunnels.
const (
	None Tunnel = iota
	GRE
	GREEthernet
	ERSPAN1
	ERSPAN2
	ERSPAN3
	ERSPAN3Platform // with the optional subheader
)

// A Spec describes a frame. Src and Dst must be of one family, as must OuterSrc
// and OuterDst if there is a tunnel.
type Spec struct {
	Src, Dst netip.AddrPort
	Payload  []byte
	Options  bool // IPv4 options, or two IPv6 extension headers

	SrcMAC, DstMAC net.HardwareAddr
	VLANs          []uint16 // with two, the first is an 802.1ad tag

	Tunnel             Tunnel
	OuterSrc, OuterDst netip.Addr
	Checksum, Sequence bool   // GRE's optional fields
	Key                uint32 // the GRE key if not 0, or the ERSPAN session
	InnerVLAN          uint16
}

// Build returns the frame, with right checksums, padded to 60 bytes.
func (s Spec) Build() []byte {
	ip, etherType := ipLayer(s.Src.Addr(), s.Dst.Addr(), layers.IPProtocolUDP)
	udp := &layers.UDP{SrcPort: layers.UDPPort(s.Src.Port()), DstPort: layers.UDPPort(s.Dst.Port())}
	must(udp.SetNetworkLayerForChecksum(ip.(gopacket.NetworkLayer)))
	body := serialize(udp, gopacket.Payload(s.Payload))
	if s.Options {
		body = addOptions(ip, body)
	}
	body = serialize(ip, gopacket.Payload(body))
	if s.Tunnel != None {
		body = s.wrap(body, etherType)
		ip, etherType = ipLayer(s.OuterSrc, s.OuterDst, layers.IPProtocolGRE)
		body = serialize(ip, gopacket.Payload(body))
	}
	return ethernet(s.SrcMAC, s.DstMAC, s.VLANs, etherType, body)
}

func (s Spec) wrap(body []byte, etherType layers.EthernetType) []byte {
	gre := &layers.GRE{Protocol: etherType, ChecksumPresent: s.Checksum, SeqPresent: s.Sequence, Seq: 77}
	if s.Tunnel != GRE {
		var tags []uint16
		if s.InnerVLAN != 0 {
			tags = append(tags, s.InnerVLAN)
		}
		body = ethernet(s.SrcMAC, net.HardwareAddr{2, 0, 0, 0, 0, 9}, tags, etherType, body)
	}
	session := []byte{byte(s.Key >> 8 & 3), byte(s.Key)}
	switch s.Tunnel {
	case GRE:
		gre.KeyPresent, gre.Key = s.Key != 0, s.Key
	case GREEthernet:
		gre.KeyPresent, gre.Key, gre.Protocol = s.Key != 0, s.Key, layers.EthernetTypeTransparentEthernetBridging
	case ERSPAN1:
		gre.Protocol, gre.SeqPresent = layers.EthernetTypeERSPAN, false
	case ERSPAN2:
		gre.Protocol, gre.SeqPresent = layers.EthernetTypeERSPAN, true
		body = serialize(&layers.ERSPANII{Version: 1, SessionID: uint16(s.Key), Index: 5}, gopacket.Payload(body))
	case ERSPAN3: // gopacket has no layer for it
		gre.Protocol, body = 0x22eb, slices.Concat([]byte{0x20, 0}, session, make([]byte, 8), body)
	case ERSPAN3Platform:
		gre.Protocol, body = 0x22eb, slices.Concat([]byte{0x20, 0}, session, []byte{7: 1}, make([]byte, 8), body)
	}
	return serialize(gre, gopacket.Payload(body))
}

func ipLayer(src, dst netip.Addr, protocol layers.IPProtocol) (gopacket.SerializableLayer, layers.EthernetType) {
	if src.Is6() {
		return &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: protocol, SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}, layers.EthernetTypeIPv6
	}
	return &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}, layers.EthernetTypeIPv4
}

func addOptions(ip gopacket.SerializableLayer, body []byte) []byte {
	if v4, ok := ip.(*layers.IPv4); ok {
		const noOperation = 1
		v4.Options = slices.Repeat([]layers.IPv4Option{{OptionType: noOperation, OptionLength: 1}}, 4)
		return body
	}
	ip.(*layers.IPv6).NextHeader = layers.IPProtocolIPv6HopByHop
	padding := []byte{0, 1, 4, 0, 0, 0, 0}
	return slices.Concat([]byte{byte(layers.IPProtocolIPv6Destination)}, padding, []byte{byte(layers.IPProtocolUDP)}, padding, body)
}

func ethernet(src, dst net.HardwareAddr, vlans []uint16, etherType layers.EthernetType, body []byte) []byte {
	for i, vlan := range slices.Backward(vlans) {
		body = serialize(&layers.Dot1Q{VLANIdentifier: vlan, Type: etherType}, gopacket.Payload(body))
		etherType = layers.EthernetTypeDot1Q
		if i == 0 && len(vlans) > 1 {
			etherType = layers.EthernetTypeQinQ
		}
	}
	return serialize(&layers.Ethernet{SrcMAC: src, DstMAC: dst, EthernetType: etherType}, gopacket.Payload(body))
}

func serialize(stack ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	must(gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buffer.Bytes()
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
