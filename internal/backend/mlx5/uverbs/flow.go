package uverbs

import (
	"encoding/binary"
	"errors"
)

var be = binary.BigEndian

// specs is a rule as the specifications that every kernel takes. The kernel
// reduces one for UDP or GRE that has no mask to its IP protocol (parse_flow_attr),
// which fragments meet too.
type specs struct {
	bytes []byte
	count uint8
}

func (s *specs) add(kind uint32, value, mask []byte) {
	header := specHeader{kind: kind}
	header.size = uint16(len(raw(&header)) + len(value) + len(mask))
	s.bytes = append(s.bytes, raw(&header)...)
	s.bytes = append(s.bytes, value...)
	s.bytes = append(s.bytes, mask...)
	s.count++
}

func (s *specs) addMatch(m *Match) {
	if m.hasEthernet {
		var value, mask ethernetFilter
		m.putMACs(value.dstMAC[:], mask.dstMAC[:], value.srcMAC[:], mask.srcMAC[:])
		be.PutUint16(value.etherType[:], m.outer.etherType)
		fill(mask.etherType[:], m.outer.etherType != 0)
		be.PutUint16(value.vlanTag[:], m.vlan)
		be.PutUint16(mask.vlanTag[:], maskIf[uint16](m.vlan != 0)&vlanIDMask)
		s.add(specEthernet, raw(&value), raw(&mask))
	}
	s.addLayer(&m.outer, 0)
	switch {
	case m.tunnel == gre:
		var value, mask greFilter
		be.PutUint16(value.protocol[:], m.greProtocol)
		fill(mask.protocol[:], m.greProtocol != 0)
		be.PutUint32(value.key[:], m.key)
		fill(mask.key[:], m.hasKey)
		s.add(specGRE, raw(&value), raw(&mask))
	case m.tunnel == vxlan && m.hasKey:
		var value, mask tunnelFilter
		be.PutUint32(value.tunnelID[:], m.key)
		fill(mask.tunnelID[1:], true)
		s.add(specVXLAN, raw(&value), raw(&mask))
	}
	if m.inner.etherType != 0 {
		var value, mask ethernetFilter
		be.PutUint16(value.etherType[:], m.inner.etherType)
		fill(mask.etherType[:], true)
		s.add(specEthernet|specInner, raw(&value), raw(&mask))
	}
	s.addLayer(&m.inner, specInner)
}

const vlanIDMask = 0xfff

func (s *specs) addLayer(l *layer, depth uint32) {
	protocolMask := maskIf[uint8](l.protocol != 0)
	switch l.version {
	case 4:
		value, mask := ipv4Filter{proto: l.protocol}, ipv4Filter{proto: protocolMask}
		l.putAddresses(value.srcIP[:], mask.srcIP[:], value.dstIP[:], mask.dstIP[:])
		s.add(specIPv4|depth, raw(&value), raw(&mask))
	case 6:
		value, mask := ipv6Filter{nextHdr: l.protocol}, ipv6Filter{nextHdr: protocolMask}
		l.putAddresses(value.srcIP[:], mask.srcIP[:], value.dstIP[:], mask.dstIP[:])
		s.add(specIPv6|depth, raw(&value), raw(&mask))
	}
	if l.hasUDP {
		var value, mask udpFilter
		be.PutUint16(value.dstPort[:], l.port)
		be.PutUint16(mask.dstPort[:], l.portMask)
		s.add(specUDP|depth, raw(&value), raw(&mask))
	}
}

// CreateFlow steers what matches to an RSS queue pair, marked with a 24-bit
// tag. Priority 0 comes first. An equal rule with another tag gives EEXIST.
func (c *Context) CreateFlow(qp Queue, m Match, priority uint16, tag uint32) (Handle, error) {
	if m.serviceTag || m.tunnel == geneve && m.hasKey {
		return 0, errors.New("only a flow matcher can ask for an 802.1ad tag or Geneve's VNI")
	}
	var s specs
	s.addMatch(&m)
	action := tagSpec{tagID: tag}
	action.header = specHeader{kind: specTag, size: uint16(len(raw(&action)))}
	s.bytes = append(s.bytes, raw(&action)...)
	req := createFlow{qpHandle: uint32(qp.Handle), size: uint16(len(s.bytes)), priority: priority, specs: s.count + 1, port: c.port}
	var resp createFlowResp
	err := c.invoke("creating a flow rule", command{number: extended | cmdCreateFlow, in: append(raw(&req), s.bytes...), out: raw(&resp)})
	return Handle(resp.flowHandle), err
}

// DestroyFlow destroys a rule of any kind.
func (c *Context) DestroyFlow(rule Handle) error {
	return c.invoke("destroying a flow rule", command{number: extended | cmdDestroyFlow, in: raw(&destroyFlow{flowHandle: uint32(rule)})})
}
