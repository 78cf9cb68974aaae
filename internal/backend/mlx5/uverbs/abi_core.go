package uverbs

// The layouts and numbers of rdma/ib_user_verbs.h and its companions. The test
// in test/abi compiles every line of each abi*.go file against the C
// name in its comment; a field without a comment has its own name in C.

const (
	// ABIVersion is what /sys/class/infiniband_verbs/abi_version must hold.
	ABIVersion = 6 // IB_USER_VERBS_ABI_VERSION

	ioctlRequest  = 0xc0181b01 // RDMA_VERBS_IOCTL
	attrMandatory = 1          // UVERBS_ATTR_F_MANDATORY

	objectDevice      = 0      // UVERBS_OBJECT_DEVICE
	methodInvokeWrite = 0      // UVERBS_METHOD_INVOKE_WRITE
	attrCoreIn        = 0      // UVERBS_ATTR_CORE_IN
	attrCoreOut       = 1      // UVERBS_ATTR_CORE_OUT
	attrWriteCommand  = 2      // UVERBS_ATTR_WRITE_CMD
	attrDriverIn      = 0x1000 // UVERBS_ATTR_UHW_IN
	attrDriverOut     = 0x1001 // UVERBS_ATTR_UHW_OUT

	extended = 0x80000000 // IB_USER_VERBS_CMD_FLAG_EXTENDED

	cmdGetContext    = 0  // IB_USER_VERBS_CMD_GET_CONTEXT
	cmdQueryDevice   = 1  // IB_USER_VERBS_EX_CMD_QUERY_DEVICE
	cmdQueryPort     = 2  // IB_USER_VERBS_CMD_QUERY_PORT
	cmdAllocPD       = 3  // IB_USER_VERBS_CMD_ALLOC_PD
	cmdDeallocPD     = 4  // IB_USER_VERBS_CMD_DEALLOC_PD
	cmdRegMR         = 9  // IB_USER_VERBS_CMD_REG_MR
	cmdDeregMR       = 13 // IB_USER_VERBS_CMD_DEREG_MR
	cmdCreateChannel = 17 // IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL
	cmdCreateCQ      = 18 // IB_USER_VERBS_CMD_CREATE_CQ
	cmdDestroyCQ     = 20 // IB_USER_VERBS_CMD_DESTROY_CQ
	cmdCreateQP      = 24 // IB_USER_VERBS_CMD_CREATE_QP
	cmdQueryQP       = 25 // IB_USER_VERBS_CMD_QUERY_QP
	cmdModifyQP      = 26 // IB_USER_VERBS_CMD_MODIFY_QP
	cmdDestroyQP     = 27 // IB_USER_VERBS_CMD_DESTROY_QP
	cmdCreateFlow    = 50 // IB_USER_VERBS_EX_CMD_CREATE_FLOW
	cmdDestroyFlow   = 51 // IB_USER_VERBS_EX_CMD_DESTROY_FLOW
	cmdCreateWQ      = 52 // IB_USER_VERBS_EX_CMD_CREATE_WQ
	cmdModifyWQ      = 53 // IB_USER_VERBS_EX_CMD_MODIFY_WQ
	cmdDestroyWQ     = 54 // IB_USER_VERBS_EX_CMD_DESTROY_WQ
	cmdCreateTable   = 55 // IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL
	cmdDestroyTable  = 56 // IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL

	accessLocalWrite      = 1       // IB_UVERBS_ACCESS_LOCAL_WRITE
	accessRelaxedOrdering = 1 << 20 // IB_UVERBS_ACCESS_RELAXED_ORDERING

	linkLayerEthernet = 2    // IBV_LINK_LAYER_ETHERNET
	offersEndPadding  = 0x10 // IB_UVERBS_DEVICE_PCI_WRITE_END_PADDING >> 32
	rawPacketChecksum = 4    // IBV_RAW_PACKET_CAP_IP_CSUM

	qpRawPacket    = 8    // IB_UVERBS_QPT_RAW_PACKET
	qpHasTable     = 1    // IB_UVERBS_CREATE_QP_MASK_IND_TABLE
	qpAttrState    = 1    // IBV_QP_STATE
	qpAttrPort     = 0x20 // IBV_QP_PORT
	qpReset        = 0    // IBV_QPS_RESET
	qpInit         = 1    // IBV_QPS_INIT
	qpReadyToRecv  = 2    // IBV_QPS_RTR
	qpReadyToSend  = 3    // IBV_QPS_RTS
	wqEndPadding   = 8    // IB_UVERBS_WQ_FLAGS_PCI_WRITE_END_PADDING
	wqAttrState    = 1    // IBV_WQ_ATTR_STATE
	wqAttrOldState = 2    // IBV_WQ_ATTR_CURR_STATE
)

// The states of a work queue.
const (
	WQReset = 0 // IBV_WQS_RESET
	WQReady = 1 // IBV_WQS_RDY
	WQError = 2 // IBV_WQS_ERR
)

// The asynchronous events that matter to raw Ethernet.
const (
	EventCQError       = 0  // IBV_EVENT_CQ_ERR
	EventQPFatal       = 1  // IBV_EVENT_QP_FATAL
	EventQPRequest     = 2  // IBV_EVENT_QP_REQ_ERR
	EventQPAccess      = 3  // IBV_EVENT_QP_ACCESS_ERR
	EventDeviceFatal   = 8  // IBV_EVENT_DEVICE_FATAL
	EventWorkQueueDead = 19 // IBV_EVENT_WQ_FATAL
)

type ioctlHeader struct { // ib_uverbs_ioctl_hdr
	length, objectID, methodID, numAttrs uint16
	_                                    uint64
	driverID                             uint32
	_                                    uint32
}

type ioctlAttr struct { // ib_uverbs_attr
	attrID, len, flags uint16
	_                  uint16
	data               uint64
}

// An Event is one read from the asynchronous event descriptor.
type Event struct { // ib_uverbs_async_event_desc
	Element uint64
	Type    uint32 // event_type
	_       uint32
}

// A CompletionEvent is one read from a completion channel.
type CompletionEvent struct { // ib_uverbs_comp_event_desc
	CQ uint64 // cq_handle
}

type getContext struct { // ib_uverbs_get_context
	_ uint64
}

type getContextResp struct { // ib_uverbs_get_context_resp
	asyncFD, numCompVectors uint32
}

type queryDevice struct { // ib_uverbs_ex_query_device
	_ [2]uint32
}

type queryDeviceResp struct { // ib_uverbs_ex_query_device_resp
	firmware         uint64 // base.fw_ver
	_                [36]byte
	part             uint32 // base.vendor_part_id
	_                [28]byte
	maxCQE           uint32 // base.max_cqe
	_                [144]byte
	deviceCapFlagsEx uint64
	_                [8]byte
	maxTableSize     uint32 // rss_caps.max_rwq_indirection_table_size
	_                [8]byte
	rawPacketCaps    uint32
	_                [48]byte
}

type queryPort struct { // ib_uverbs_query_port
	_       uint64
	portNum uint8
	_       [7]byte
}

type queryPortResp struct { // ib_uverbs_query_port_resp
	_         [9]uint32
	_         uint8
	linkLayer uint8
	_         [2]byte
}

type allocPD struct { // ib_uverbs_alloc_pd
	_ uint64
}

type allocPDResp struct { // ib_uverbs_alloc_pd_resp
	pdHandle uint32
}

type deallocPD struct { // ib_uverbs_dealloc_pd
	pdHandle uint32
}

type regMR struct { // ib_uverbs_reg_mr
	_                     uint64
	start, length, hcaVA  uint64
	pdHandle, accessFlags uint32
}

type regMRResp struct { // ib_uverbs_reg_mr_resp
	mrHandle, lkey uint32
	_              uint32
}

type deregMR struct { // ib_uverbs_dereg_mr
	mrHandle uint32
}

type createChannel struct { // ib_uverbs_create_comp_channel
	_ uint64
}

type createChannelResp struct { // ib_uverbs_create_comp_channel_resp
	fd uint32
}

type createCQ struct { // ib_uverbs_create_cq
	_               uint64
	userHandle      uint64
	cqe, compVector uint32
	compChannel     int32
	_               uint32
}

type createCQResp struct { // ib_uverbs_create_cq_resp
	cqHandle, cqe uint32
}

type destroyCQ struct { // ib_uverbs_destroy_cq
	_        uint64
	cqHandle uint32
	_        uint32
}

type destroyCQResp struct { // ib_uverbs_destroy_cq_resp
	_ [2]uint32
}

type createQP struct { // ib_uverbs_ex_create_qp
	userHandle                           uint64
	pdHandle, sendCQHandle, recvCQHandle uint32
	_                                    uint32
	maxSendWR                            uint32
	_                                    uint32
	maxSendSGE                           uint32
	_                                    [9]byte
	qpType                               uint8
	_                                    [2]byte
	compMask                             uint32
	_                                    uint32
	table                                uint32 // rwq_ind_tbl_handle
	_                                    uint32
}

type createQPResp struct { // ib_uverbs_ex_create_qp_resp
	qpHandle       uint32 // base.qp_handle
	qpn            uint32 // base.qpn
	_              [7]uint32
	responseLength uint32
}

type queryQP struct { // ib_uverbs_query_qp
	_                  uint64
	qpHandle, attrMask uint32
}

type queryQPResp struct { // ib_uverbs_query_qp_resp
	_ [128]byte
}

type modifyQP struct { // ib_uverbs_modify_qp
	_                  [64]byte
	qpHandle, attrMask uint32
	_                  [24]byte
	qpState            uint8
	_                  [7]byte
	portNum            uint8
	_                  [7]byte
}

type destroyQP struct { // ib_uverbs_destroy_qp
	_        uint64
	qpHandle uint32
	_        uint32
}

type destroyQPResp struct { // ib_uverbs_destroy_qp_resp
	_ uint32
}

type createWQ struct { // ib_uverbs_ex_create_wq
	_                                 [2]uint32
	userHandle                        uint64
	pdHandle, cqHandle, maxWR, maxSGE uint32
	createFlags                       uint32
	_                                 uint32
}

type createWQResp struct { // ib_uverbs_ex_create_wq_resp
	_               uint32
	responseLength  uint32
	wqHandle, maxWR uint32
	_               uint32
	wqn             uint32
}

type modifyWQ struct { // ib_uverbs_ex_modify_wq
	attrMask, wqHandle, wqState, currWQState uint32
	_                                        [2]uint32
}

type destroyWQ struct { // ib_uverbs_ex_destroy_wq
	_        uint32
	wqHandle uint32
}

type destroyWQResp struct { // ib_uverbs_ex_destroy_wq_resp
	_ [4]uint32
}

type createTable struct { // ib_uverbs_ex_create_rwq_ind_table
	_       uint32
	logSize uint32 // log_ind_tbl_size
}

type createTableResp struct { // ib_uverbs_ex_create_rwq_ind_table_resp
	_              uint32
	responseLength uint32
	indTblHandle   uint32
	_              uint32
}

type destroyTable struct { // ib_uverbs_ex_destroy_rwq_ind_table
	_            uint32
	indTblHandle uint32
}
