package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// Access registers.
const (
	regPMTU       = 0x5003
	regPTYS       = 0x5004
	regPAOS       = 0x5006
	regPFCC       = 0x5007
	regPPCNT      = 0x5008
	regNodeDesc   = 0x6001
	regEndianness = 0x7004
)

const (
	maxMTU   = 10000 // the port's MTU counts the Ethernet header and the FCS
	fcsSize  = 4
	minFrame = 60
)

type port struct {
	cable, enabled             bool
	loopUnicast, loopMulticast bool
	mtu                        int
	vport                      ifc.View
	counters                   portCounters
}

func (p *port) up() bool { return p.cable && p.enabled }

func (d *Device) initPort() {
	v := d.cfg.Header.New("nic_vport_context")
	m := d.cfg.MAC
	copy(v.Bytes("permanent_address")[2:], m[:])
	for _, guid := range []string{"node_guid", "port_guid", "system_image_guid"} {
		copy(v.Bytes(guid), []byte{m[0], m[1], m[2], 3, 0, m[3], m[4], m[5]})
	}
	v.Set("min_wqe_inline_mode", bit(d.cfg.InlineL2))
	d.port = port{cable: true, enabled: true, loopUnicast: true, loopMulticast: true, mtu: 1522, vport: v}
}

// SetLink plugs the cable in or pulls it out.
func (d *Device) SetLink(up bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.switchLink(&d.port.cable, up)
}

func (d *Device) switchLink(which *bool, on bool) {
	was := d.port.up()
	*which = on
	if d.port.up() == was {
		return
	}
	subtype := byte(4) // active
	if was {
		subtype = 1 // down
	}
	d.raise(eventPort, subtype, [28]byte{8: 1 << 4})
}

func (d *Device) queryVportState(_, out ifc.View) {
	out.Fill(ifc.Fields{"admin_state": 1, "state": bit(d.port.up())})
}

// queryPkey gives the default partition key, which mlx5_ib wants even on Ethernet.
func (d *Device) queryPkey(_, out ifc.View) { out.Set("pkey.pkey", 0xffff) }

func (d *Device) queryVport(_, out ifc.View) { copy(out.Bytes("nic_vport_context"), d.port.vport.Raw) }

// modifyVport keeps what the driver reads back. Address lists filter nothing:
// every frame on the wire is offered to the flow tables.
func (d *Device) modifyVport(in, _ ifc.View) {
	for _, name := range []string{"mtu", "roce_en", "disable_uc_local_lb", "disable_mc_local_lb"} {
		if in.Is("field_select." + name) {
			d.port.vport.Set(name, in.Get("nic_vport_context."+name))
		}
	}
	d.port.loopUnicast, d.port.loopMulticast = !d.port.vport.Is("disable_uc_local_lb"), !d.port.vport.Is("disable_mc_local_lb")
}

func (d *Device) accessRegister(in, out ifc.View) {
	write := in.Get("op_mod") == 0
	data := out.Bytes("register_data")
	copy(data, in.Bytes("register_data"))
	switch id := in.Get("register_id"); id {
	case regPMTU:
		r := d.cfg.Header.View("pmtu_reg", data)
		if write {
			if r.Get("admin_mtu") > maxMTU {
				refuse(badParameter, "MTU %d", r.Get("admin_mtu"))
			}
			d.port.mtu = int(r.Get("admin_mtu"))
		}
		r.Fill(ifc.Fields{"max_mtu": maxMTU, "admin_mtu": uint32(d.port.mtu), "oper_mtu": uint32(d.port.mtu)})
	case regPTYS:
		const speed = 1 << 27 // 25GBASE-CR
		d.cfg.Header.View("ptys_reg", data).Fill(ifc.Fields{
			"eth_proto_capability": speed, "eth_proto_admin": speed, "eth_proto_oper": speed * bit(d.port.up()),
		})
	case regPAOS:
		r := d.cfg.Header.View("paos_reg", data)
		if write && r.Is("ase") {
			d.switchLink(&d.port.enabled, r.Get("admin_status") != 2)
		}
		r.Fill(ifc.Fields{"admin_status": 2 - bit(d.port.enabled), "oper_status": 2 - bit(d.port.up())})
	case regPPCNT:
		d.physicalCounters(d.cfg.Header.View("ppcnt_reg", data))
	case regPFCC, regNodeDesc, regEndianness:
	default:
		refuse(badParameter, "register %#x is not modelled", id)
	}
}

func (d *Device) addVXLANPort(in, _ ifc.View) { d.vxlanPorts[in.Get("vxlan_udp_port")] = true }

func (d *Device) deleteVXLANPort(in, _ ifc.View) { delete(d.vxlanPorts, in.Get("vxlan_udp_port")) }
