package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// matchSection is the size of each part of a match: outer headers, miscellany,
// inner headers, and further parts that are not modelled.
const matchSection = 64

// Receive takes a frame from the wire.
func (d *Device) Receive(frame []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.port.up() {
		return
	}
	if len(frame)+fcsSize > d.port.mtu {
		d.logf("drop: received frame of %d bytes; the port's MTU is %d with the FCS", len(frame), d.port.mtu)
		d.port.counters.tooLong++
		return
	}
	frame = pad(frame)
	if d.port.counters.toDiscard > 0 {
		d.port.counters.toDiscard--
		d.port.counters.discards++
		return
	}
	d.port.counters.rx.count(frame)
	d.steer(frame, nil)
}

// steer walks a frame through the flow tables. A looped frame has a sender.
func (d *Device) steer(frame []byte, sender *sq) {
	p := d.parse(frame)
	key := d.matchKey(p)
	for t := d.root; t != nil; {
		e := t.lookup(key)
		if e == nil {
			t = t.miss
			continue
		}
		for _, c := range e.counters {
			c.packets++
			c.octets += uint64(len(frame))
		}
		for _, dest := range e.tirs {
			if dest.takes(frame, sender) {
				d.dispatch(dest, p, e.tag)
			}
		}
		if t = e.next; t == nil {
			return
		}
	}
	d.port.counters.unsteered++
}

func (t *flowTable) lookup(key []byte) *flowEntry {
entries:
	for _, e := range t.entries {
		for i := 0; i < len(e.mask); i += 8 {
			if (le.Uint64(key[i:])^le.Uint64(e.value[i:]))&le.Uint64(e.mask[i:]) != 0 {
				continue entries
			}
		}
		return e
	}
	return nil
}

// matchMask returns the enabled sections of a group's mask. It refuses a mask
// with fields that matchKey does not fill, which would silently match wrongly.
func (d *Device) matchMask(criteria []byte, enabled uint32) []byte {
	if enabled>>3 != 0 {
		refuse(badParameter, "match sections %#x are not modelled", enabled)
	}
	mask := make([]byte, 3*matchSection)
	for i := range mask {
		mask[i] = criteria[i] * byte(enabled>>(i/matchSection)&1)
	}
	misc := d.cfg.Header.View("fte_match_set_misc", append([]byte(nil), mask[matchSection:2*matchSection]...))
	misc.Fill(ifc.Fields{"gre_c_present": 0, "gre_k_present": 0, "gre_s_present": 0, "gre_protocol": 0, "gre_key.key": 0, "vxlan_vni": 0, "geneve_vni": 0})
	if d.cfg.OldSteering && d.cfg.Header.View("fte_match_set_lyr_2_4", mask).Is("frag") {
		refuse(badParameter, "this card cannot match fragments")
	}
	for i, b := range misc.Raw {
		if b != 0 {
			refuse(badParameter, "matching on byte %d of the miscellaneous parameters is not modelled", i)
		}
	}
	return mask
}

// matchKey lays a packet's fields out the way flow entries hold their values.
func (d *Device) matchKey(p *packet) []byte {
	key := d.cfg.Header.New("fte_match_param")
	p.outer.describe(key.Sub("outer_headers"))
	p.inner.describe(key.Sub("inner_headers"))
	if p.vniField != "" {
		key.Sub("misc_parameters").Set(p.vniField, p.vni)
	}
	if p.gre != nil {
		misc, flags := key.Sub("misc_parameters"), p.gre[0]
		misc.Set("gre_c_present", bit(flags&greChecksum != 0))
		misc.Set("gre_k_present", bit(flags&greKey != 0))
		misc.Set("gre_s_present", bit(flags&greSequence != 0))
		misc.Set("gre_protocol", uint32(be.Uint16(p.gre[2:])))
		if flags&greKey != 0 {
			copy(misc.Bytes("gre_key"), p.gre[4+4*bit(flags&greChecksum != 0):])
		}
	}
	return key.Raw
}

func (h *headers) describe(v ifc.View) {
	if h.macs != nil {
		copy(v.Bytes("dmac_47_16"), h.macs)
		copy(v.Bytes("dmac_15_0"), h.macs[4:])
		copy(v.Bytes("smac_47_16"), h.macs[6:])
		copy(v.Bytes("smac_15_0"), h.macs[10:])
	}
	v.Set("ethertype", uint32(h.etherType))
	if h.tagType != 0 {
		v.Set("cvlan_tag", bit(h.tagType == etherCVLAN))
		v.Set("svlan_tag", bit(h.tagType == etherSVLAN))
		v.Set("first_prio", uint32(h.tag>>13))
		v.Set("first_cfi", uint32(h.tag>>12))
		v.Set("first_vid", uint32(h.tag))
	}
	if h.version == 0 {
		return
	}
	v.Set("ip_version", uint32(h.version))
	v.Set("ip_protocol", uint32(h.protocol))
	v.Set("ip_dscp", uint32(h.class>>2))
	v.Set("ip_ecn", uint32(h.class))
	v.Set("ttl_hoplimit", uint32(h.ttl))
	v.Set("frag", bit(h.fragment))
	copy(v.Bytes("src_ipv4_src_ipv6")[16-len(h.src):], h.src)
	copy(v.Bytes("dst_ipv4_dst_ipv6")[16-len(h.dst):], h.dst)
	if h.version == 4 {
		v.Set("ipv4_ihl", uint32(h.l4-h.l3)/4)
	}
	if !h.hasPorts() {
		return
	}
	if l4 := h.frame[h.l4:]; h.protocol == protoUDP {
		copy(v.Bytes("udp_sport"), l4)
		copy(v.Bytes("udp_dport"), l4[2:])
	} else {
		copy(v.Bytes("tcp_sport"), l4)
		copy(v.Bytes("tcp_dport"), l4[2:])
		v.Set("tcp_flags", uint32(be.Uint16(l4[12:])))
	}
}
