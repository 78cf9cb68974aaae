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
