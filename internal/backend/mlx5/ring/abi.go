package ring

// What the card reads and writes, checked by test/abi against
// infiniband/mlx5dv.h or, where marked, the kernel's include/linux/mlx5.
// Fields of more than a byte are big-endian.

const (
	// CQESize is the size of a completion.
	CQESize = 64 // sizeof(struct mlx5_cqe64)
	// BlockSize is the unit of a send queue.
	BlockSize = 64 // MLX5_SEND_WQE_BB
	// SegmentSize is the unit of a send entry, and the size of a receive entry.
	SegmentSize = 16 // sizeof(struct mlx5_wqe_data_seg)

	cqeSent         = 0  // MLX5_CQE_REQ
	cqeReceived     = 2  // MLX5_CQE_RESP_SEND
	cqeReceiveError = 14 // MLX5_CQE_RESP_ERR
	cqeInvalid      = 15 // MLX5_CQE_INVALID

	cqeCompressed = 3          // kernel: MLX5_COMPRESSED
	minisPerSlot  = 8          // kernel: MLX5_MINI_CQE_ARRAY_SIZE
	inlineBit     = 0x80000000 // MLX5_INLINE_SEG

	cqeL3OK = 2 // MLX5_CQE_L3_OK
	cqeL4OK = 4 // MLX5_CQE_L4_OK

	syndromeLength     = 1 // MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR
	syndromeOperation  = 2 // MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR
	syndromeProtection = 4 // MLX5_CQE_SYNDROME_LOCAL_PROT_ERR
	syndromeFlushed    = 5 // MLX5_CQE_SYNDROME_WR_FLUSH_ERR

	opSend        = 0x0a // MLX5_OPCODE_SEND
	opMultiPacket = 0x29 // kernel: MLX5_OPCODE_ENHANCED_MPSW
	wantCQE       = 8    // MLX5_WQE_CTRL_CQ_UPDATE

	sumInnerL3 = 0x10 // kernel: MLX5_ETH_WQE_L3_INNER_CSUM
	sumInnerL4 = 0x20 // kernel: MLX5_ETH_WQE_L4_INNER_CSUM
	sumL3      = 0x40 // MLX5_ETH_WQE_L3_CSUM
	sumL4      = 0x80 // MLX5_ETH_WQE_L4_CSUM

	ethernetSumsAt       = 4  // offsetof(struct mlx5_wqe_eth_seg, cs_flags)
	ethernetInlineSizeAt = 12 // offsetof(struct mlx5_wqe_eth_seg, inline_hdr_sz)
	ethernetInlineAt     = 14 // offsetof(struct mlx5_wqe_eth_seg, inline_hdr_start)

	recordReceive = 0 // MLX5_RCV_DBR
	recordSend    = 1 // MLX5_SND_DBR

	uarArm  = 0x20  // MLX5_CQ_DOORBELL
	uarSend = 0x800 // kernel: MLX5_BF_OFFSET
)

type cqe struct { // mlx5_cqe64
	tunnel     uint8 // rsvd0[0]
	_          uint8
	wqeID      uint16 // wqe_id
	_          [24]byte
	valid      uint8 // hds_ip_ext
	_          [15]byte
	byteCnt    uint32
	timestamp  uint64
	_          uint32
	wqeCounter uint16
	_          uint8
	opOwn      uint8
}

type errorCQE struct { // mlx5_err_cqe
	_              [54]byte
	vendorSyndrome uint8 // vendor_err_synd
	syndrome       uint8
	_              [8]byte
}

type dataSegment struct { // mlx5_wqe_data_seg
	byteCount, lkey uint32
	addr            uint64
}

//nolint:unused // TX.finish writes the first two fields as one word
type controlSegment struct { // mlx5_wqe_ctrl_seg
	opmodIdxOpcode, qpnDS uint32
	_                     [3]byte
	flags                 uint8 // fm_ce_se
	_                     uint32
}

type miniCQE struct { // kernel: mlx5_mini_cqe8
	_       uint32
	byteCnt uint32
}
