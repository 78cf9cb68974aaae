package uverbs

// The mlx5 provider's parts of the commands, from rdma/mlx5-abi.h.

const (
	driverMLX5 = 1 // RDMA_DRIVER_MLX5

	libCap4KUAR      = 1 // MLX5_LIB_CAP_4K_UAR
	libCapDynamicUAR = 2 // MLX5_LIB_CAP_DYN_UAR

	inlineNone   = 1 // MLX5_USER_INLINE_MODE_NONE
	inlineL2     = 2 // MLX5_USER_INLINE_MODE_L2
	inlineIP     = 3 // MLX5_USER_INLINE_MODE_IP
	inlineTCPUDP = 4 // MLX5_USER_INLINE_MODE_TCP_UDP

	supportsEMPW   = 4 // MLX5_IB_SUPPORT_EMPW
	offloadsVXLAN  = 1 // MLX5_IB_TUNNELED_OFFLOADS_VXLAN
	offloadsGeneve = 4 // MLX5_IB_TUNNELED_OFFLOADS_GENEVE
	offloadsGRE    = 2 // MLX5_IB_TUNNELED_OFFLOADS_GRE
	hashToeplitz   = 1 // MLX5_RX_HASH_FUNC_TOEPLITZ

	cqHasUARPage    = 2     // MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX
	qpHasUARPage    = 0x400 // MLX5_QP_FLAG_UAR_PAGE_INDEX
	qpTunnelOffload = 4     // MLX5_QP_FLAG_TUNNEL_OFFLOADS

	objectUAR        = 0x1008 // MLX5_IB_OBJECT_UAR
	methodAllocUAR   = 0x1000 // MLX5_IB_METHOD_UAR_OBJ_ALLOC
	methodDestroyUAR = 0x1001 // MLX5_IB_METHOD_UAR_OBJ_DESTROY
	attrUARHandle    = 0x1000 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE
	attrUARType      = 0x1001 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE
	attrUAROffset    = 0x1002 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET
	attrUARLength    = 0x1003 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH
	attrUARPage      = 0x1004 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID
	attrUARToDestroy = 0x1000 // MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE
	uarNonCached     = 1      // MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC

	contextDEVX       = 1      // MLX5_IB_ALLOC_UCTX_DEVX
	objectDEVX        = 0x1001 // MLX5_IB_OBJECT_DEVX_OBJ
	methodDEVXCreate  = 0x1000 // MLX5_IB_METHOD_DEVX_OBJ_CREATE
	methodDEVXDestroy = 0x1001 // MLX5_IB_METHOD_DEVX_OBJ_DESTROY
	methodDEVXModify  = 0x1002 // MLX5_IB_METHOD_DEVX_OBJ_MODIFY
	methodDEVXQuery   = 0x1003 // MLX5_IB_METHOD_DEVX_OBJ_QUERY
	attrDEVXHandle    = 0x1000 // MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE | MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE | MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE | MLX5_IB_ATTR_DEVX_OBJ_QUERY_HANDLE
	attrDEVXIn        = 0x1001 // MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN | MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN | MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN
	attrDEVXOut       = 0x1002 // MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT | MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT | MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT

	miniHasSum   = 2    // MLX5_IB_CQE_RES_FORMAT_CSUM
	wqStriding   = 1    // MLX5_IB_CREATE_WQ_STRIDING_RQ
	selfLoopback = 0x40 // MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC

	clockVersion1 = 1     // 1 << MLX5_IB_CLOCK_INFO_V1
	clockPage     = 0x700 // MLX5_IB_MMAP_CLOCK_INFO << 8
	timerPage     = 0x500 // MLX5_IB_MMAP_CORE_CLOCK << 8
	hasTimer      = 1     // MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET
	clockUpdating = 1     // MLX5_IB_CLOCK_INFO_KERNEL_UPDATING
)

// The fields that an RSS queue pair can hash.
const (
	HashIPv4  = 0x03    // MLX5_RX_HASH_SRC_IPV4 | MLX5_RX_HASH_DST_IPV4
	HashIPv6  = 0x0c    // MLX5_RX_HASH_SRC_IPV6 | MLX5_RX_HASH_DST_IPV6
	HashUDP   = 0xc0    // MLX5_RX_HASH_SRC_PORT_UDP | MLX5_RX_HASH_DST_PORT_UDP
	HashInner = 1 << 31 // MLX5_RX_HASH_INNER
)

type mlx5Context struct { // mlx5_ib_alloc_ucontext_req_v2
	totalNumBfregs, numLowLatencyBfregs uint32
	flags                               uint32
	_                                   uint32
	maxCQEVersion                       uint8
	_                                   [7]byte
	libCaps                             uint64
}

type mlx5ContextResp struct { // mlx5_ib_alloc_ucontext_resp
	_                               [2]uint32
	totBfregs                       uint32
	cacheLineSize                   uint32
	maxSQDescSz                     uint16
	_                               uint16
	maxSendWqebb, maxRecvWR         uint32
	_                               [2]uint32
	compMask, responseLength        uint32
	cqeVersion                      uint8
	_                               uint8
	ethMinInline, clockInfoVersions uint8
	hcaCoreClockOffset              uint64
	_                               [2]uint64
}

type mlx5QueryDeviceResp struct { // mlx5_ib_query_device_resp
	_                  [2]uint64
	hashFields         uint64 // rss_caps.rx_hash_fields_mask
	hashFunctions      uint8  // rss_caps.rx_hash_function
	_                  [7]byte
	maxCompressed      uint32 // cqe_comp_caps.max_num
	miniFormats        uint32 // cqe_comp_caps.supported_format
	_                  [16]byte
	multiPacket        uint32 // mlx5_ib_support_multi_pkt_send_wqes
	_                  [12]byte
	minLogStride       uint32 // striding_rq_caps.min_single_stride_log_num_of_bytes
	maxLogStride       uint32 // striding_rq_caps.max_single_stride_log_num_of_bytes
	minLogStrides      uint32 // striding_rq_caps.min_single_wqe_log_num_of_strides
	maxLogStrides      uint32 // striding_rq_caps.max_single_wqe_log_num_of_strides
	stridingQPTypes    uint32 // striding_rq_caps.supported_qpts
	_                  uint32
	tunnelOffloadsCaps uint32
	_                  uint32
}

type mlx5AllocPDResp struct { // mlx5_ib_alloc_pd_resp
	_ uint32
}

type mlx5CreateCQ struct { // mlx5_ib_create_cq
	bufAddr, dbAddr             uint64
	cqeSize                     uint32
	cqeCompEn, cqeCompResFormat uint8
	flags, uarPageIndex         uint16
	_                           [6]byte
}

type mlx5CreateCQResp struct { // mlx5_ib_create_cq_resp
	cqn uint32
	_   uint32
}

type mlx5CreateQP struct { // mlx5_ib_create_qp
	_          uint64
	dbAddr     uint64
	sqWQECount uint32
	_          [2]uint32
	flags      uint32
	_          uint32
	bfregIndex uint32
	sqBufAddr  uint64
	_          uint64
}

type mlx5CreateRSS struct { // mlx5_ib_create_qp_rss
	rxHashFieldsMask         uint64
	rxHashFunction, rxKeyLen uint8
	_                        [6]byte
	rxHashKey                [128]byte
	_                        uint32
	flags                    uint32
}

type mlx5CreateQPResp struct { // mlx5_ib_create_qp_resp
	_ [5]uint64
}

type mlx5CreateWQ struct { // mlx5_ib_create_wq
	bufAddr, dbAddr        uint64
	rqWQECount, rqWQEShift uint32
	_                      [2]uint32
	compMask               uint32
	logStride              uint32 // single_stride_log_num_of_bytes
	logStrides             uint32 // single_wqe_log_num_of_strides
	_                      uint32
}

type mlx5CreateWQResp struct { // mlx5_ib_create_wq_resp
	_ [2]uint32
}

type mlx5ModifyWQ struct { // mlx5_ib_modify_wq
	_ [2]uint32
}

type clockInfo struct { // mlx5_ib_clock_info
	sign               uint32
	_                  uint32
	nsec, cycles, frac uint64
	mult, shift        uint32
	mask               uint64
	_                  uint64
}
