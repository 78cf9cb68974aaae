package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// Capability pages.
const (
	capGeneral  = 0
	capEthernet = 1
	capRoCE     = 4
	capFlow     = 7
)

type capability struct{ max, current []byte }

func (d *Device) initCaps() {
	d.caps = map[uint32]*capability{}
	define := func(page uint32, v ifc.View) {
		d.caps[page] = &capability{v.Raw, append([]byte(nil), v.Raw...)}
	}
	modern := bit(!d.cfg.InlineL2)

	general := d.cfg.Header.New("cmd_hca_cap")
	general.Fill(ifc.Fields{
		"port_type": 1, "num_ports": 1, "eth_net_offloads": 1, "nic_flow_table": 1,
		"roce": bit(!d.cfg.HideRoCE), "xrc": 1, "rc": 1, "ud": 1, "cqe_version": 1, "cq_moderation": 1, "cq_oi": 1,
		"log_pg_sz": 12, "uar_sz": 4, "log_bf_reg_size": 9, "log_max_msg": 30,
		"device_frequency_mhz": 1000, "device_frequency_khz": 1000000,

		"log_max_qp": 12, "log_max_qp_sz": 15, "log_max_srq": 8, "log_max_srq_sz": 15,
		"log_max_cq": 16, "log_max_cq_sz": 22, "log_max_eq": 7, "log_max_eq_sz": 22,
		"log_max_mkey": 16, "log_max_mrw_sz": 64, "log_max_klm_list_size": 16,
		"log_max_pd": 16, "log_max_xrcd": 16, "log_max_transport_domain": 16,
		"log_max_rq": 16, "log_max_sq": 16, "log_max_wq_sz": 15, "log_max_rmp": 8,
		"log_max_tir": 16, "log_max_tis": 16, "log_max_rqt": 16, "log_max_rqt_size": logMaxRQT,
		"max_wqe_sz_sq": 1024, "max_wqe_sz_rq": 512, "max_qp_cnt": 0xff,
		"log_max_current_uc_list": 7, "log_max_current_mc_list": 7, "log_max_vlan_list": 7,

		"max_flow_counter_15_0": 0xffff, "end_pad": 1,
		"disable_local_lb_uc": 1, "disable_local_lb_mc": 1,
		"vport_counters": 1, "nic_receive_steering_discard": 1, "out_of_seq_cnt": 1,
		"modify_rq_counter_set_id": 1, "rts2rts_qp_counters_set_id": 1,
		"umr_ptr_rlky": 1, "umr_extended_translation_offset": 1, "striding_rq": 1,
		"cqe_compression": 1, "cqe_compression_max_num": maxHeld, "mini_cqe_resp_stride_index": 1,
	})
	if d.cfg.DEVX {
		general.Fill(ifc.Fields{"log_max_uctx": 10, "log_max_umem": 16, "uctx_cap": 1})
	}
	define(capGeneral, general)

	ethernet := d.cfg.Header.New("per_protocol_networking_offload_caps")
	ethernet.Fill(ifc.Fields{
		"csum_cap": 1, "cqe_checksum_full": 1, "vlan_cap": 1, "max_lso_cap": 18,
		"rss_ind_tbl_cap": logMaxRQT, "self_lb_en_modifiable": 1, "reg_umr_sq": 1,
		"tunnel_stateless_gre":   bit(!d.cfg.HideGRE),
		"tunnel_stateless_vxlan": bit(!d.cfg.HideGRE), "tunnel_stateless_geneve_rx": bit(!d.cfg.HideGRE),
		"wqe_inline_mode": 1 + modern, // 1: as the vport says; 2: never needed
		"wqe_vlan_insert": modern, "multi_pkt_send_wqe": modern, "enhanced_multi_pkt_send_wqe": modern,
	})
	define(capEthernet, ethernet)

	// Without RoCE there is no GID table, and so no gid_attrs/ndevs in sysfs.
	roce := d.cfg.Header.New("roce_cap")
	roce.Fill(ifc.Fields{"l3_type": 7, "roce_version": 5, "roce_address_table_size": 16})
	define(capRoCE, roce)

	flow := d.cfg.Header.New("flow_table_nic_cap")
	flow.Set("nic_rx_multi_path_tirs", 1)
	rx := flow.Sub("flow_table_properties_nic_receive")
	rx.Fill(ifc.Fields{
		"ft_support": 1, "flow_modify_en": 1, "modify_root": 1,
		"identified_miss_table_mode": 1, "flow_table_modify": 1,
		"max_ft_level": 255, "log_max_ft_size": 16, "log_max_ft_num": 16,
		"log_max_destination": 6, "log_max_flow": 16,
		"ft_field_support.outer_gre_protocol": 1, "ft_field_support.outer_gre_key": 1,
		"ft_field_support.outer_ipv4_ttl": 1, "flow_counter": 1,
		"ft_field_support.outer_vxlan_vni": 1, "ft_field_support.outer_geneve_vni": 1,
	})
	for _, name := range []string{
		"dmac", "smac", "ether_type", "ip_version", "first_prio", "first_cfi", "first_vid",
		"sip", "dip", "frag", "ip_protocol", "ip_ecn", "ip_dscp",
		"udp_sport", "udp_dport", "tcp_sport", "tcp_dport", "tcp_flags",
	} {
		rx.Set("ft_field_support.outer_"+name, 1)
		rx.Set("ft_field_support.inner_"+name, 1)
	}
	define(capFlow, flow)
}

// capPage gives an empty page, which offers nothing, for those not defined.
func (d *Device) capPage(in ifc.View) *capability {
	if c := d.caps[in.Get("op_mod")>>1]; c != nil {
		return c
	}
	return &capability{}
}

func (d *Device) queryCap(in, out ifc.View) {
	if c := d.capPage(in); in.Get("op_mod")&1 == 0 {
		copy(out.Bytes("capability"), c.max)
	} else {
		copy(out.Bytes("capability"), c.current)
	}
}

func (d *Device) setCap(in, _ ifc.View) { copy(d.capPage(in).current, in.Bytes("capability")) }
