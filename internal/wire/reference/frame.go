// Package reference builds frames with gopacket. The self-test and the tests use
// it to judge our parser, our header writer and a card on frames that none of
// them wrote. It allocates freely, and is not for the data path.
package reference

import (
	"cmp"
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
	VXLAN
	Geneve // with Ethernet inside
	GeneveIP
)

// A Spec describes a frame. Src and Dst must be of one family, as must OuterSrc
// and OuterDst if there is a tunnel.
type Spec struct {
	Src, Dst netip.AddrPort
	Payload  []byte
	Options  bool  // IPv4 options, or two IPv6 extension headers
	TTL      uint8 // or hop limit; 0 for 64
	Class    uint8 // DSCP and ECN

	SrcMAC, DstMAC net.HardwareAddr
	VLANs          []uint16 // with two, the first is an 802.1ad tag

	Tunnel             Tunnel
	OuterSrc, OuterDst netip.Addr
	Checksum           bool   // GRE's, or the outer UDP checksum, which is otherwise 0
	Sequence           bool   // GRE's
	Key                uint32 // the GRE key if not 0, the ERSPAN session, or the VNI

	// These are for VXLAN and Geneve.
	OuterPort         uint16 // 0 for the usual one
	OuterSrcPort      uint16 // 0 for 49152
	GeneveOptions     int    // how many options of 8 bytes, up to 31
	Control, Critical bool   // Geneve's O and C bits

	// These are for the Ethernet frame in a tunnel, from the outside in.
	VendorTag uint16 // VNTag, CiscoTimeTag or 0
	InnerVLAN uint16
	MPLS      []uint32 // labels
}

// Build returns the frame, with right checksums, padded to 60 bytes.
func (s Spec) Build() []byte {
	ip, etherType := ipLayer(s.Src.Addr(), s.Dst.Addr(), layers.IPProtocolUDP)
	switch ip := ip.(type) {
	case *layers.IPv4:
		ip.TTL = cmp.Or(s.TTL, ip.TTL)
		ip.TOS = s.Class
	case *layers.IPv6:
		ip.HopLimit = cmp.Or(s.TTL, ip.HopLimit)
		ip.TrafficClass = s.Class
	}
	body := datagram(ip, s.Src.Port(), s.Dst.Port(), s.Payload)
	if s.Options {
		body = addOptions(ip, body)
	}
	body = serialize(ip, gopacket.Payload(body))
	if s.Tunnel != None {
		body, etherType = s.wrap(body, etherType)
	}
	return ethernet(s.SrcMAC, s.DstMAC, s.VLANs, etherType, body)
}

func datagram(ip gopacket.SerializableLayer, srcPort, dstPort uint16, payload []byte) []byte {
	udp := &layers.UDP{SrcPort: layers.UDPPort(srcPort), DstPort: layers.UDPPort(dstPort)}
	must(udp.SetNetworkLayerForChecksum(ip.(gopacket.NetworkLayer)))
	return serialize(udp, gopacket.Payload(payload))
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
	etherType, body = addVLANs(vlans, etherType, body)
	return serialize(&layers.Ethernet{SrcMAC: src, DstMAC: dst, EthernetType: etherType}, gopacket.Payload(body))
}

func addVLANs(vlans []uint16, etherType layers.EthernetType, body []byte) (layers.EthernetType, []byte) {
	for i, vlan := range slices.Backward(vlans) {
		body = serialize(&layers.Dot1Q{VLANIdentifier: vlan, Type: etherType}, gopacket.Payload(body))
		etherType = layers.EthernetTypeDot1Q
		if i == 0 && len(vlans) > 1 {
			etherType = layers.EthernetTypeQinQ
		}
	}
	return etherType, body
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
