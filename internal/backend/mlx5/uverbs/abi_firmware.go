package uverbs

// Firmware commands for DEVX. In mlx5_ifc.h each byte of a struct stands for one
// bit of a big-endian message.
const (
	opAllocCounters = 0x771 // kernel: MLX5_CMD_OP_ALLOC_Q_COUNTER
	opQueryCounters = 0x773 // kernel: MLX5_CMD_OP_QUERY_Q_COUNTER
	opModifyRQ      = 0x909 // kernel: MLX5_CMD_OP_MODIFY_RQ

	allocInSize  = 16 // kernel: MLX5_ST_SZ_BYTES(alloc_q_counter_in)
	allocOutSize = 16 // kernel: MLX5_ST_SZ_BYTES(alloc_q_counter_out)
	allocSetAt   = 11 // kernel: MLX5_BYTE_OFF(alloc_q_counter_out, counter_set_id)

	queryInSize        = 32  // kernel: MLX5_ST_SZ_BYTES(query_q_counter_in)
	queryOutSize       = 256 // kernel: MLX5_ST_SZ_BYTES(query_q_counter_out)
	querySetAt         = 31  // kernel: MLX5_BYTE_OFF(query_q_counter_in, counter_set_id)
	queryOutOfBufferAt = 48  // kernel: MLX5_BYTE_OFF(query_q_counter_out, out_of_buffer)

	modifyInSize    = 272 // kernel: MLX5_ST_SZ_BYTES(modify_rq_in)
	modifyOutSize   = 16  // kernel: MLX5_ST_SZ_BYTES(modify_rq_out)
	modifyQueueAt   = 8   // kernel: MLX5_BYTE_OFF(modify_rq_in, rq_state)
	modifyMaskAt    = 16  // kernel: MLX5_BYTE_OFF(modify_rq_in, modify_bitmask)
	modifyStateAt   = 33  // kernel: MLX5_BYTE_OFF(modify_rq_in, ctx.state)
	modifySetAt     = 44  // kernel: MLX5_BYTE_OFF(modify_rq_in, ctx.counter_set_id)
	modifyCounters  = 8   // kernel: MLX5_MODIFY_RQ_IN_MODIFY_BITMASK_RQ_COUNTER_SET_ID
	firmwareRQReady = 1   // kernel: MLX5_RQC_STATE_RDY
)

// Flow counters.
const (
	opAllocFlowCounter = 0x939 // kernel: MLX5_CMD_OP_ALLOC_FLOW_COUNTER
	opQueryFlowCounter = 0x93b // kernel: MLX5_CMD_OP_QUERY_FLOW_COUNTER

	allocFlowInSize  = 16 // kernel: MLX5_ST_SZ_BYTES(alloc_flow_counter_in)
	allocFlowOutSize = 16 // kernel: MLX5_ST_SZ_BYTES(alloc_flow_counter_out)
	allocFlowIDAt    = 8  // kernel: MLX5_BYTE_OFF(alloc_flow_counter_out, flow_counter_id)

	queryFlowInSize    = 32 // kernel: MLX5_ST_SZ_BYTES(query_flow_counter_in)
	queryFlowOutSize   = 32 // kernel: MLX5_ST_SZ_BYTES(query_flow_counter_out) + MLX5_ST_SZ_BYTES(traffic_counter)
	queryFlowIDAt      = 28 // kernel: MLX5_BYTE_OFF(query_flow_counter_in, flow_counter_id)
	queryFlowPacketsAt = 16 // kernel: MLX5_BYTE_OFF(query_flow_counter_out, flow_statistics)
)

// A match. The fields count from the start of their section.
const (
	matchSectionSize = 64  // kernel: MLX5_ST_SZ_BYTES(fte_match_set_lyr_2_4)
	matchTunnelAt    = 64  // kernel: MLX5_BYTE_OFF(fte_match_param, misc_parameters)
	matchInnerAt     = 128 // kernel: MLX5_BYTE_OFF(fte_match_param, inner_headers)

	matchSrcMACAt = 0  // kernel: MLX5_BYTE_OFF(fte_match_set_lyr_2_4, smac_47_16)
	matchDstMACAt = 8  // kernel: MLX5_BYTE_OFF(fte_match_set_lyr_2_4, dmac_47_16)
	matchSrcIPAt  = 32 // kernel: MLX5_BYTE_OFF(fte_match_set_lyr_2_4, src_ipv4_src_ipv6)
	matchDstIPAt  = 48 // kernel: MLX5_BYTE_OFF(fte_match_set_lyr_2_4, dst_ipv4_dst_ipv6)

	matchEtherTypeBit   = 48  // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, ethertype)
	matchVLANBit        = 116 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, first_vid)
	matchProtocolBit    = 128 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, ip_protocol)
	matchCustomerTagBit = 144 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, cvlan_tag)
	matchServiceTagBit  = 145 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, svlan_tag)
	matchFragmentBit    = 146 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, frag)
	matchVersionBit     = 147 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, ip_version)
	matchDstPortBit     = 240 // kernel: __mlx5_bit_off(fte_match_set_lyr_2_4, udp_dport)
	matchGREProtocolBit = 112 // kernel: __mlx5_bit_off(fte_match_set_misc, gre_protocol)
	matchGREKeyBit      = 128 // kernel: __mlx5_bit_off(fte_match_set_misc, gre_key)
	matchVXLANBit       = 160 // kernel: __mlx5_bit_off(fte_match_set_misc, vxlan_vni)
	matchGeneveBit      = 192 // kernel: __mlx5_bit_off(fte_match_set_misc, geneve_vni)
)
