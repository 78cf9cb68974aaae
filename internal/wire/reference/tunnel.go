package reference

import (
	"cmp"
	"encoding/binary"
	"net"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

// The EtherTypes of vendors' tags.
const (
	VNTag        = 0x8926
	CiscoTimeTag = 0x8988
)

// wrap puts an IP packet in the tunnel, and returns the outer IP packet and its type.
func (s Spec) wrap(body []byte, etherType layers.EthernetType) ([]byte, layers.EthernetType) {
	if s.Tunnel != GRE && s.Tunnel != GeneveIP {
		body = s.innerFrame(body, etherType)
		etherType = layers.EthernetTypeTransparentEthernetBridging
	}
	if s.Tunnel < VXLAN {
		ip, outerType := ipLayer(s.OuterSrc, s.OuterDst, layers.IPProtocolGRE)
		return serialize(ip, gopacket.Payload(s.gre(body, etherType))), outerType
	}
	var port uint16
	if s.Tunnel == VXLAN {
		port = 4789
		body = serialize(&layers.VXLAN{ValidIDFlag: true, VNI: s.Key}, gopacket.Payload(body))
	} else {
		port = 6081
		body = s.geneve(body, etherType)
	}
	ip, outerType := ipLayer(s.OuterSrc, s.OuterDst, layers.IPProtocolUDP)
	body = datagram(ip, cmp.Or(s.OuterSrcPort, 49152), cmp.Or(s.OuterPort, port), body)
	if !s.Checksum {
		clear(body[6:8])
	}
	return serialize(ip, gopacket.Payload(body)), outerType
}

func (s Spec) innerFrame(body []byte, etherType layers.EthernetType) []byte {
	for i, label := range slices.Backward(s.MPLS) {
		body = serialize(&layers.MPLS{Label: label, StackBottom: i == len(s.MPLS)-1, TTL: 64}, gopacket.Payload(body))
		etherType = layers.EthernetTypeMPLSUnicast
	}
	if s.InnerVLAN != 0 {
		etherType, body = addVLANs([]uint16{s.InnerVLAN}, etherType, body)
	}
	if s.VendorTag != 0 { // gopacket has no layer for these
		fields := map[uint16][]byte{VNTag: {0x80, 1, 0, 2}, CiscoTimeTag: {1, 2, 3, 4, 5, 6}}[s.VendorTag]
		body = append(binary.BigEndian.AppendUint16(fields, uint16(etherType)), body...)
		etherType = layers.EthernetType(s.VendorTag)
	}
	return ethernet(s.SrcMAC, net.HardwareAddr{2, 0, 0, 0, 0, 9}, nil, etherType, body)
}

func (s Spec) geneve(body []byte, etherType layers.EthernetType) []byte {
	const experimentalClass, criticalType = 0xff00, 0x80
	geneve := &layers.Geneve{Protocol: etherType, VNI: s.Key, OAMPacket: s.Control, CriticalOption: s.Critical}
	for i := range s.GeneveOptions {
		option := &layers.GeneveOption{Class: experimentalClass, Type: uint8(i), Data: []byte{1, 2, 3, 4}}
		if s.Critical {
			option.Type |= criticalType
		}
		geneve.Options = append(geneve.Options, option)
	}
	return serialize(geneve, gopacket.Payload(body))
}

func (s Spec) gre(body []byte, etherType layers.EthernetType) []byte {
	gre := &layers.GRE{Protocol: etherType, ChecksumPresent: s.Checksum, SeqPresent: s.Sequence, Seq: 77}
	session := []byte{byte(s.Key >> 8 & 3), byte(s.Key)}
	switch s.Tunnel {
	case GRE, GREEthernet:
		gre.KeyPresent, gre.Key = s.Key != 0, s.Key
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
