package capture

import (
	"bytes"
	"encoding/binary"

	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Link types that package layers does not name.
const (
	linkRawIP          = 12 // what old files have for LinkTypeRaw
	linkRawIPOnOpenBSD = 14
	linkNFLOG          = 239
)

// asEthernet puts an Ethernet header in the place of another link's. A record
// too short for its link's header becomes a frame that is not IP.
func (r *Reader) asEthernet(rec record) ([]byte, error) {
	var etherType uint16
	var body []byte
	switch rec.link {
	case layers.LinkTypeEthernet:
		return rec.data, nil
	case layers.LinkTypeLinuxSLL:
		etherType, body = afterHeader(rec.data, 16, 14)
	case layers.LinkTypeLinuxSLL2:
		etherType, body = afterHeader(rec.data, 20, 0)
	case layers.LinkTypeNull, layers.LinkTypeLoop: // each system numbers IPv6 its own way
		body = rec.data[min(4, len(rec.data)):]
		etherType = packet.TypeOfIP(body)
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6, linkRawIP, linkRawIPOnOpenBSD:
		body = rec.data
		etherType = packet.TypeOfIP(body)
	case layers.LinkTypePPP, layers.LinkTypePPP_HDLC:
		etherType, body = afterPPP(rec.data)
	case linkNFLOG:
		body = nflogPayload(rec.data, rec.order)
		etherType = packet.TypeOfIP(body)
	default:
		return nil, &LinkTypeError{int(rec.link)}
	}
	r.frame = append(r.frame[:0], make([]byte, packet.EthernetSize-2)...)
	r.frame = append(binary.BigEndian.AppendUint16(r.frame, etherType), body...)
	return r.frame, nil
}

// afterHeader splits off a header of fixed size that holds an EtherType.
func afterHeader(data []byte, size, typeAt int) (etherType uint16, body []byte) {
	if len(data) < size {
		return 0, nil
	}
	return binary.BigEndian.Uint16(data[typeAt:]), data[size:]
}

func afterPPP(data []byte) (etherType uint16, body []byte) {
	const ciscoUnicast, ciscoMulticast, protocolIPv4, protocolIPv6 = 0x0f, 0x8f, 0x21, 0x57
	if len(data) > 0 && (data[0] == ciscoUnicast || data[0] == ciscoMulticast) { // Cisco HDLC shares the link type
		return afterHeader(data, 4, 2)
	}
	// Peers may agree to omit the address and control bytes, and the protocol's leading zero.
	data = bytes.TrimPrefix(data, []byte{0xff, 0x03})
	data = bytes.TrimPrefix(data, []byte{0})
	switch {
	case len(data) > 0 && data[0] == protocolIPv4:
		return packet.TypeIPv4, data[1:]
	case len(data) > 0 && data[0] == protocolIPv6:
		return packet.TypeIPv6, data[1:]
	}
	return 0, data
}

// nflogPayload returns the packet among a record's netlink attributes, if it has one.
func nflogPayload(data []byte, order binary.ByteOrder) []byte {
	const headerSize, attributeHeaderSize, payloadAttribute = 4, 4, 9
	for at := headerSize; at+attributeHeaderSize <= len(data); {
		size := int(order.Uint16(data[at:]))
		if size < attributeHeaderSize {
			break
		}
		if order.Uint16(data[at+2:]) == payloadAttribute {
			return data[at+attributeHeaderSize : min(at+size, len(data))]
		}
		at += int(padded(uint32(size)))
	}
	return nil
}
