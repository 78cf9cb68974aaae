package uverbs

import (
	"encoding/binary"
	"net"
	"net/netip"
)

var be = binary.BigEndian

// A Match is the specifications of a flow rule, from the outside in. Matches
// are comparable. A zero argument to a method matches anything.
type Match struct {
	specs string
	count uint8
	inner uint32
}

func (m Match) with(kind uint32, value, mask []byte) Match {
	header := specHeader{kind: kind | m.inner}
	header.size = uint16(len(raw(&header)) + len(value) + len(mask))
	m.specs += string(raw(&header)) + string(value) + string(mask)
	m.count++
	return m
}

func fill(mask []byte, wanted bool) {
	for i := range mask {
		if wanted {
			mask[i] = 0xff
		}
	}
}

// Ethernet adds a destination address and a VLAN ID.
func (m Match) Ethernet(dst [6]byte, vlan uint16) Match {
	value, mask := ethernetFilter{dstMAC: dst}, ethernetFilter{}
	fill(mask.dstMAC[:], dst != [6]byte{})
	if vlan != 0 {
		be.PutUint16(value.vlanTag[:], vlan)
		be.PutUint16(mask.vlanTag[:], 0xfff)
	}
	return m.with(specEthernet, raw(&value), raw(&mask))
}

// IP adds an IP header of one family.
func (m Match) IP(v6 bool, src netip.Prefix, dst netip.Addr, protocol uint8) Match {
	addresses := func(srcValue, srcMask, dstValue, dstMask []byte) {
		copy(srcValue, src.Addr().AsSlice())
		copy(srcMask, net.CIDRMask(src.Bits(), 8*len(srcMask)))
		copy(dstValue, dst.AsSlice())
		fill(dstMask, dst.IsValid())
	}
	var protocolMask uint8
	if protocol != 0 {
		protocolMask = 0xff
	}
	if v6 {
		value, mask := ipv6Filter{nextHdr: protocol}, ipv6Filter{nextHdr: protocolMask}
		addresses(value.srcIP[:], mask.srcIP[:], value.dstIP[:], mask.dstIP[:])
		return m.with(specIPv6, raw(&value), raw(&mask))
	}
	value, mask := ipv4Filter{proto: protocol}, ipv4Filter{proto: protocolMask}
	addresses(value.srcIP[:], mask.srcIP[:], value.dstIP[:], mask.dstIP[:])
	return m.with(specIPv4, raw(&value), raw(&mask))
}

// UDP adds a UDP header.
func (m Match) UDP(dstPort uint16) Match {
	var value, mask udpFilter
	be.PutUint16(value.dstPort[:], dstPort)
	fill(mask.dstPort[:], dstPort != 0)
	return m.with(specUDP, raw(&value), raw(&mask))
}

// GRE adds a GRE header. What is added after it matches inside the tunnel.
func (m Match) GRE(protocol uint16, key uint32, hasKey bool) Match {
	var value, mask greFilter
	be.PutUint16(value.protocol[:], protocol)
	fill(mask.protocol[:], protocol != 0)
	be.PutUint32(value.key[:], key)
	fill(mask.key[:], hasKey)
	m = m.with(specGRE, raw(&value), raw(&mask))
	m.inner = specInner
	return m
}

// CreateFlow steers what matches to an RSS queue pair, marked with a 24-bit
// tag. Priority 0 comes first. An equal rule with another tag gives EEXIST.
func (c *Context) CreateFlow(qp Queue, m Match, priority uint16, tag uint32) (Handle, error) {
	action := tagSpec{tagID: tag}
	action.header = specHeader{kind: specTag, size: uint16(len(raw(&action)))}
	specs := m.specs + string(raw(&action))
	req := createFlow{qpHandle: uint32(qp.Handle), size: uint16(len(specs)), priority: priority, specs: m.count + 1, port: c.port}
	var resp createFlowResp
	err := c.invoke("creating a flow rule", command{number: extended | cmdCreateFlow, in: append(raw(&req), specs...), out: raw(&resp)})
	return Handle(resp.flowHandle), err
}

// DestroyFlow undoes CreateFlow.
func (c *Context) DestroyFlow(rule Handle) error {
	return c.invoke("destroying a flow rule", command{number: extended | cmdDestroyFlow, in: raw(&destroyFlow{flowHandle: uint32(rule)})})
}
