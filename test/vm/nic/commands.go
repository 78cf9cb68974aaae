package nic

import "github.com/millrace-io/millrace/test/vm/ifc"

// commands lists every firmware command that the device accepts.
var commands = map[string]handler{
	"ENABLE_HCA":             accept,
	"DISABLE_HCA":            accept,
	"INIT_HCA":               accept,
	"TEARDOWN_HCA":           accept,
	"NOP":                    accept,
	"QUERY_PAGES":            accept, // this firmware needs no host memory
	"MANAGE_PAGES":           accept,
	"SET_ISSI":               accept,
	"QUERY_ISSI":             (*Device).queryISSI,
	"QUERY_ADAPTER":          (*Device).queryAdapter,
	"QUERY_HCA_CAP":          (*Device).queryCap,
	"SET_HCA_CAP":            (*Device).setCap,
	"QUERY_SPECIAL_CONTEXTS": (*Device).querySpecialKeys,

	"ACCESS_REG":               (*Device).accessRegister,
	"QUERY_VPORT_STATE":        (*Device).queryVportState,
	"MODIFY_VPORT_STATE":       accept,
	"QUERY_NIC_VPORT_CONTEXT":  (*Device).queryVport,
	"MODIFY_NIC_VPORT_CONTEXT": (*Device).modifyVport,
	"QUERY_VPORT_COUNTER":      (*Device).queryVportCounters,
	"QUERY_VNIC_ENV":           (*Device).queryVnicCounters,
	"QUERY_HCA_VPORT_PKEY":     (*Device).queryPkey,
	"SET_ROCE_ADDRESS":         accept,

	"ALLOC_UAR":                allocate(kindUAR),
	"DEALLOC_UAR":              destroy(kindUAR),
	"ALLOC_PD":                 allocate(kindPD),
	"DEALLOC_PD":               destroy(kindPD),
	"ALLOC_TRANSPORT_DOMAIN":   allocate(kindDomain),
	"DEALLOC_TRANSPORT_DOMAIN": destroy(kindDomain),
	"ALLOC_Q_COUNTER":          (*Device).allocQCounter,
	"QUERY_Q_COUNTER":          (*Device).queryQCounter,
	"DEALLOC_Q_COUNTER":        destroy(kindQCounter),
	"CREATE_MKEY":              (*Device).createMkey,
	"DESTROY_MKEY":             destroy(kindMkey),

	"CREATE_EQ":   (*Device).createEQ,
	"DESTROY_EQ":  destroy(kindEQ),
	"CREATE_CQ":   (*Device).createCQ,
	"MODIFY_CQ":   (*Device).modifyCQ,
	"DESTROY_CQ":  destroy(kindCQ),
	"CREATE_TIS":  (*Device).createTIS,
	"QUERY_TIS":   (*Device).queryTIS,
	"DESTROY_TIS": destroy(kindTIS),
	"CREATE_SQ":   (*Device).createSQ,
	"MODIFY_SQ":   (*Device).modifySQ,
	"QUERY_SQ":    (*Device).querySQ,
	"DESTROY_SQ":  destroy(kindSQ),
	"CREATE_RQ":   (*Device).createRQ,
	"MODIFY_RQ":   (*Device).modifyRQ,
	"QUERY_RQ":    (*Device).queryRQ,
	"DESTROY_RQ":  destroy(kindRQ),
	"CREATE_RQT":  (*Device).createRQT,
	"MODIFY_RQT":  (*Device).modifyRQT,
	"DESTROY_RQT": destroy(kindRQT),
	"CREATE_TIR":  (*Device).createTIR,
	"MODIFY_TIR":  (*Device).modifyTIR,
	"DESTROY_TIR": destroy(kindTIR),

	"CREATE_FLOW_TABLE":       (*Device).createFlowTable,
	"MODIFY_FLOW_TABLE":       (*Device).modifyFlowTable,
	"DESTROY_FLOW_TABLE":      (*Device).destroyFlowTable,
	"SET_FLOW_TABLE_ROOT":     (*Device).setRoot,
	"CREATE_FLOW_GROUP":       (*Device).createFlowGroup,
	"DESTROY_FLOW_GROUP":      destroy(kindFlowGroup),
	"SET_FLOW_TABLE_ENTRY":    (*Device).setFlowEntry,
	"DELETE_FLOW_TABLE_ENTRY": (*Device).deleteFlowEntry,

	"ALLOC_FLOW_COUNTER":     (*Device).allocFlowCounter,
	"QUERY_FLOW_COUNTER":     (*Device).queryFlowCounter,
	"DEALLOC_FLOW_COUNTER":   destroy(kindFlowCounter),
	"ADD_VXLAN_UDP_DPORT":    (*Device).addVXLANPort,
	"DELETE_VXLAN_UDP_DPORT": (*Device).deleteVXLANPort,

	"CREATE_UCTX":  allocate(kindUser),
	"DESTROY_UCTX": destroy(kindUser),
	"CREATE_UMEM":  (*Device).createUmem,
	"DESTROY_UMEM": destroy(kindUmem),

	// mlx5_ib wants these RDMA objects for itself. Only UMR and NOP run on a QP.
	"CREATE_QP":       (*Device).createQP,
	"RST2INIT_QP":     (*Device).initQP,
	"INIT2INIT_QP":    accept,
	"INIT2RTR_QP":     accept,
	"RTR2RTS_QP":      moveQP(stateReady),
	"2ERR_QP":         moveQP(stateError),
	"2RST_QP":         moveQP(stateReset),
	"DESTROY_QP":      destroy(kindQP),
	"ALLOC_XRCD":      allocate(kindXRCD),
	"DEALLOC_XRCD":    destroy(kindXRCD),
	"CREATE_XRC_SRQ":  allocate(kindXRCSRQ),
	"DESTROY_XRC_SRQ": destroy(kindXRCSRQ),
	"CREATE_RMP":      allocate(kindRMP),
	"DESTROY_RMP":     destroy(kindRMP),
}

// layoutNames holds the commands whose layouts are not named after them.
var layoutNames = map[string]string{
	"ACCESS_REG":              "access_register",
	"SET_FLOW_TABLE_ENTRY":    "set_fte",
	"DELETE_FLOW_TABLE_ENTRY": "delete_fte",
	"2ERR_QP":                 "qp_2err",
	"2RST_QP":                 "qp_2rst",
}

func accept(*Device, ifc.View, ifc.View) {}

func (d *Device) queryISSI(_, out ifc.View) { out.Set("supported_issi_dw0", 1<<1) }

func (d *Device) queryAdapter(_, out ifc.View) {
	out.Set("query_adapter_struct.ieee_vendor_id", 0x0002c9)
	copy(out.Bytes("query_adapter_struct.vsd_contd_psid"), "EMULATED")
}
