package softnic

import (
	"slices"

	"golang.org/x/sys/unix"
)

// From enum ib_flow_spec_type.
const (
	specEthernet, specIPv4, specIPv6 = 0x20, 0x30, 0x31
	specUDP, specGRE                 = 0x41, 0x51
	specVXLAN                        = 0x50
	specInner, specTag               = 0x100, 0x1000
)

var specSizes = map[uint32]int{specEthernet: 40, specIPv4: 32, specIPv6: 88, specUDP: 16, specVXLAN: 16, specGRE: 24, specTag: 16}

// optional holds the byte ranges of the fields that the kernel reads only under
// a mask: the VLAN tag, the protocol, and the hop limit with the byte after it.
var optional = map[uint32][][2]int{specEthernet: {{14, 16}}, specIPv4: {{8, 9}, {10, 12}}, specIPv6: {{36, 37}, {38, 40}}}

// specs turns a rule's specifications into a pattern, as parse_flow_attr does.
type specs struct {
	pattern
	tag       uint32
	hasTag    bool
	ignored   bool // a value had no mask
	multicast bool // it goes after every priority
	cfg       *Config
}

func (s *specs) parse(b fields, count int) error {
	const header = 8
	for i := range count {
		if len(b) < header {
			return refuse(unix.EINVAL, "fewer specifications than the count")
		}
		kind, size := b.u32(0), int(b.u16(4))
		if size != specSizes[kind&^specInner] || size == 0 || size > len(b) || b.u16(6) != 0 {
			return refuse(unix.EINVAL, "a specification of type %#x and %d bytes", kind, size)
		}
		if i == 0 { // flow_is_multicast_only
			s.multicast = kind == specEthernet && b[header]&1 != 0 || kind == specIPv4 && b[header+4]>>4 == 0xe
		}
		if kind == specTag {
			s.tag = b.u32(header)
			s.hasTag = true
			if s.tag >= 1<<24 {
				return refuse(unix.EINVAL, "tag %#x", s.tag)
			}
		} else if err := s.add(kind, b[header:header+(size-header)/2], b[header+(size-header)/2:size]); err != nil {
			return err
		}
		b = b[size:]
	}
	if len(b) > 0 {
		return refuse(unix.EINVAL, "%d bytes follow the last specification", len(b))
	}
	if err := s.checkEtherTypes(); err != nil {
		return err
	}
	return s.checkParser()
}

// checkParser refuses fields that the card does not find.
func (s *specs) checkParser() error {
	if s.cfg.NoGRE && !zero(s.mask[layerSize:]) || !s.cfg.parsesUDPTunnels() && !zero(s.mask[keyVXLAN:]) {
		return refuse(unix.EINVAL, "the card cannot match this tunnel or its inner headers")
	}
	return nil
}

func (s *specs) add(kind uint32, value, mask []byte) error {
	value = slices.Clone(value)
	for _, field := range optional[kind&^specInner] {
		if v := value[field[0]:field[1]]; zero(mask[field[0]:field[1]]) && !zero(v) {
			s.ignored = true
			clear(v)
		}
	}
	for i := range value {
		if value[i]&^mask[i] != 0 {
			return refuse(unix.EINVAL, "specification %#x has value bits outside its mask", kind)
		}
	}
	base := int(bit(kind&specInner != 0, layerSize))
	field := func(to, from, size int) {
		copy(s.value[base+to:], value[from:][:size])
		copy(s.mask[base+to:], mask[from:][:size])
	}
	version := func(v uint8) {
		s.value[base+keyVersion] = v
		s.mask[base+keyVersion] = 0xf
	}
	protocol := func(v, m uint8) error { // set_proto
		at := base + keyProtocol
		if m != 0 && s.mask[at] != 0 && (s.mask[at] != m || s.value[at] != v) {
			return refuse(unix.EINVAL, "the specifications name two IP protocols")
		}
		s.value[at], s.mask[at] = s.value[at]|v, s.mask[at]|m
		return nil
	}
	switch kind &^ specInner {
	case specEthernet:
		field(keyDstMAC, 0, 16)
		if !zero(mask[14:]) {
			s.value[base+keyTagged] = customerTag
			s.mask[base+keyTagged] = customerTag
		}
		return nil
	case specIPv4:
		if zero(mask[9:]) {
			version(4)
			field(keySrcIP, 0, 4)
			field(keyDstIP, 4, 4)
			return protocol(value[8], mask[8])
		}
	case specIPv6:
		if !zero(mask[32:36]) || mask[39] != 0 {
			return refuse(unix.EINVAL, "the flow label or a reserved field is masked")
		}
		if zero(mask[37:]) {
			version(6)
			field(keySrcIP, 0, 16)
			field(keyDstIP, 16, 16)
			return protocol(value[36], mask[36])
		}
	case specUDP: // with no mask this is only the protocol, which fragments have too
		field(keyDstPort, 0, 2)
		field(keySrcPort, 2, 2)
		return protocol(protocolUDP, 0xff)
	case specVXLAN:
		if mask[0] != 0 || base != 0 {
			return refuse(unix.EINVAL, "a VNI has 24 bits, and no inner form")
		}
		field(keyVXLAN, 1, 3)
		return nil
	case specGRE:
		if zero(mask[:2]) && base == 0 {
			field(keyGREProtocol, 2, 6)
			return protocol(protocolGRE, 0xff)
		}
	}
	return refuse(unix.EOPNOTSUPP, "specification %#x masks a field that this card cannot match", kind)
}

// checkEtherTypes follows is_valid_ethertype.
func (s *specs) checkEtherTypes() error {
	for _, base := range []int{0, layerSize} {
		value, mask, version := be.Uint16(s.value[base+keyEtherType:]), be.Uint16(s.mask[base+keyEtherType:]), s.value[base+keyVersion]
		if mask != 0 && version != 0 && (mask != 0xffff || value != map[uint8]uint16{4: typeIPv4, 6: typeIPv6}[version]) {
			return refuse(unix.EINVAL, "the EtherType disagrees with the IP specification")
		}
	}
	return nil
}
