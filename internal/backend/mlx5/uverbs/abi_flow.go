package uverbs

// Flow rules. Each match is a header, a value and a mask; the fields of values
// and masks are in network order.

const (
	specEthernet = 0x20   // IBV_FLOW_SPEC_ETH
	specIPv4     = 0x30   // IBV_FLOW_SPEC_IPV4
	specIPv6     = 0x31   // IBV_FLOW_SPEC_IPV6
	specUDP      = 0x41   // IBV_FLOW_SPEC_UDP
	specVXLAN    = 0x50   // IBV_FLOW_SPEC_VXLAN_TUNNEL
	specGRE      = 0x51   // IBV_FLOW_SPEC_GRE
	specInner    = 0x100  // IBV_FLOW_SPEC_INNER
	specTag      = 0x1000 // IBV_FLOW_SPEC_ACTION_TAG
)

// Flow matchers, and the rules that use them.
const (
	objectMatcher        = 0x1003 // MLX5_IB_OBJECT_FLOW_MATCHER
	methodCreateMatcher  = 0x1000 // MLX5_IB_METHOD_FLOW_MATCHER_CREATE
	methodDestroyMatcher = 0x1001 // MLX5_IB_METHOD_FLOW_MATCHER_DESTROY
	attrMatcherHandle    = 0x1000 // MLX5_IB_ATTR_FLOW_MATCHER_CREATE_HANDLE | MLX5_IB_ATTR_FLOW_MATCHER_DESTROY_HANDLE
	attrMatcherMask      = 0x1001 // MLX5_IB_ATTR_FLOW_MATCHER_MATCH_MASK
	attrMatcherType      = 0x1002 // MLX5_IB_ATTR_FLOW_MATCHER_FLOW_TYPE
	attrMatcherSections  = 0x1003 // MLX5_IB_ATTR_FLOW_MATCHER_MATCH_CRITERIA

	objectFlow       = 9      // UVERBS_OBJECT_FLOW
	methodCreateFlow = 0x1000 // MLX5_IB_METHOD_CREATE_FLOW
	attrFlowHandle   = 0x1000 // MLX5_IB_ATTR_CREATE_FLOW_HANDLE
	attrFlowValue    = 0x1001 // MLX5_IB_ATTR_CREATE_FLOW_MATCH_VALUE
	attrFlowQP       = 0x1002 // MLX5_IB_ATTR_CREATE_FLOW_DEST_QP
	attrFlowMatcher  = 0x1004 // MLX5_IB_ATTR_CREATE_FLOW_MATCHER
	attrFlowTag      = 0x1006 // MLX5_IB_ATTR_CREATE_FLOW_TAG
	attrFlowFlags    = 0x1009 // MLX5_IB_ATTR_CREATE_FLOW_FLAGS
	flowToKernel     = 1      // MLX5_IB_ATTR_CREATE_FLOW_FLAGS_DEFAULT_MISS
	attrFlowCounters = 0x1007 // MLX5_IB_ATTR_CREATE_FLOW_ARR_COUNTERS_DEVX
)

type createFlow struct { // ib_uverbs_create_flow
	_        uint32
	qpHandle uint32
	_        uint32
	size     uint16 // flow_attr.size
	priority uint16 // flow_attr.priority
	specs    uint8  // flow_attr.num_of_specs
	_        [2]byte
	port     uint8 // flow_attr.port
	_        uint32
}

type createFlowResp struct { // ib_uverbs_create_flow_resp
	_          uint32
	flowHandle uint32
}

type destroyFlow struct { // ib_uverbs_destroy_flow
	_          uint32
	flowHandle uint32
}

type specHeader struct { // ib_uverbs_flow_spec_hdr
	kind uint32 // type
	size uint16
	_    uint16
}

type ethernetFilter struct { // ib_uverbs_flow_eth_filter
	dstMAC    [6]byte
	srcMAC    [6]byte
	etherType [2]byte
	vlanTag   [2]byte
}

type ipv4Filter struct { // ib_uverbs_flow_ipv4_filter
	srcIP, dstIP [4]byte
	proto        uint8
	_            [3]byte
}

type ipv6Filter struct { // ib_uverbs_flow_ipv6_filter
	srcIP, dstIP [16]byte
	_            [4]byte
	nextHdr      uint8
	_            [3]byte
}

type udpFilter struct { // ib_uverbs_flow_tcp_udp_filter
	dstPort [2]byte
	_       [2]byte
}

type greFilter struct { // ib_uverbs_flow_gre_filter
	_        [2]byte
	protocol [2]byte
	key      [4]byte
}

type tunnelFilter struct { // ib_uverbs_flow_tunnel_filter
	tunnelID [4]byte
}

type tagSpec struct { // ib_uverbs_flow_spec_action_tag
	header specHeader // hdr
	tagID  uint32
	_      uint32
}
