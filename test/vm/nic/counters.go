package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

type traffic struct{ packets, octets uint64 }

// byCast counts frames by the kind of their destination address.
type byCast [3]traffic

var castNames = [3]string{"unicast", "multicast", "broadcast"}

func (c *byCast) count(frame []byte) {
	t := &c[frame[0]&1]
	if string(frame[:6]) == "\xff\xff\xff\xff\xff\xff" {
		t = &c[2]
	}
	t.packets++
	t.octets += uint64(len(frame))
}

func (c *byCast) onWire() (sum traffic) {
	for _, t := range c {
		sum.packets += t.packets
		sum.octets += t.octets + fcsSize*t.packets
	}
	return sum
}

type portCounters struct {
	rx, tx                       byCast
	tooLong, txErrors, unsteered uint64
	discards, toDiscard          uint64
	pauseSent, pauseReceived     uint64
}

func (d *Device) queryVportCounters(_, out ifc.View) {
	c := &d.port.counters
	for i, cast := range castNames {
		out.Set64("received_eth_"+cast+".packets", c.rx[i].packets)
		out.Set64("received_eth_"+cast+".octets", c.rx[i].octets)
		out.Set64("transmitted_eth_"+cast+".packets", c.tx[i].packets)
		out.Set64("transmitted_eth_"+cast+".octets", c.tx[i].octets)
	}
	out.Set64("transmit_errors.packets", c.txErrors)
}

func (d *Device) queryVnicCounters(_, out ifc.View) {
	out.Set64("vport_env.nic_receive_steering_discard", d.port.counters.unsteered)
}

// physicalCounters fills the IEEE 802.3 and RFC 2863 groups; the others read as zero.
func (d *Device) physicalCounters(reg ifc.View) {
	const ieee802, rfc2863 = 0, 1
	c := &d.port.counters
	fill := func(layout string, counts map[string]uint64) {
		for name, n := range counts {
			reg.Sub("counter_set." + layout).Fill(ifc.Fields{name + "_high": uint32(n >> 32), name + "_low": uint32(n)})
		}
	}
	switch reg.Get("grp") {
	case ieee802:
		fill("eth_802_3_cntrs_grp_data_layout", map[string]uint64{
			"a_frames_received_ok": c.rx.onWire().packets, "a_octets_received_ok": c.rx.onWire().octets,
			"a_frames_transmitted_ok": c.tx.onWire().packets, "a_octets_transmitted_ok": c.tx.onWire().octets,
			"a_frame_too_long_errors":             c.tooLong,
			"a_pause_mac_ctrl_frames_transmitted": c.pauseSent, "a_pause_mac_ctrl_frames_received": c.pauseReceived,
		})
	case rfc2863:
		fill("eth_2863_cntrs_grp_data_layout", map[string]uint64{"if_in_discards": c.discards})
	}
}

func (d *Device) allocFlowCounter(in, out ifc.View) {
	if in.Is("flow_counter_bulk") {
		refuse(badParameter, "bulks of flow counters are not modelled")
	}
	d.create(kindFlowCounter, out, &traffic{})
}

func (d *Device) queryFlowCounter(in, out ifc.View) {
	c := d.need(kindFlowCounter, in.Get("flow_counter_id")).state.(*traffic)
	if in.Is("num_of_counters") {
		refuse(badParameter, "bulks of flow counters are not modelled")
	}
	answer := d.cfg.Header.View("traffic_counter", out.Bytes("flow_statistics"))
	answer.Set64("packets", c.packets)
	answer.Set64("octets", c.octets)
}

// A qCounter counts for the RQs whose counter_set_id names it.
type qCounter struct{ outOfBuffer uint32 }

func (d *Device) allocQCounter(_, out ifc.View) { d.create(kindQCounter, out, &qCounter{}) }

func (d *Device) queryQCounter(in, out ifc.View) {
	c := d.need(kindQCounter, in.Get("counter_set_id")).state.(*qCounter)
	out.Set("out_of_buffer", c.outOfBuffer)
	if in.Is("clear") {
		*c = qCounter{}
	}
}
