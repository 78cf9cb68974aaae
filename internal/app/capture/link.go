package capture

import (
	"encoding/binary"

	"github.com/gopacket/gopacket/layers"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// asEthernet puts an Ethernet header in the place of another link's. A record
// too short for its link's header becomes a frame that is not IP.
func (r *Reader) asEthernet(data []byte, link layers.LinkType) ([]byte, error) {
	const rawIP, rawIPOnOpenBSD = 12, 14 // what old files have for LinkTypeRaw
	var size, typeAt int
	switch link {
	case layers.LinkTypeEthernet:
		return data, nil
	case layers.LinkTypeLinuxSLL:
		size, typeAt = 16, 14
	case layers.LinkTypeLinuxSLL2:
		size, typeAt = 20, 0
	case layers.LinkTypeNull, layers.LinkTypeLoop: // each system numbers IPv6 its own way
		size, typeAt = 4, -1
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6, rawIP, rawIPOnOpenBSD:
		size, typeAt = 0, -1
	default:
		return nil, &LinkTypeError{int(link)}
	}
	body := data[min(size, len(data)):]
	etherType := packet.TypeOfIP(body)
	if typeAt >= 0 && len(data) >= size {
		etherType = binary.BigEndian.Uint16(data[typeAt:])
	}
	r.frame = append(r.frame[:0], make([]byte, packet.EthernetSize-2)...)
	r.frame = append(binary.BigEndian.AppendUint16(r.frame, etherType), body...)
	return r.frame, nil
}
