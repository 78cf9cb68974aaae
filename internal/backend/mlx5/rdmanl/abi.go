package rdmanl

// Numbers from rdma/rdma_netlink.h, checked by test/abi.
const (
	cmdGet        = 0x1401 // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET)
	cmdPortGet    = 0x1405 // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_PORT_GET)
	cmdGetChardev = 0x140f // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV)
	cmdStatSet    = 0x1410 // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_STAT_SET)
	cmdStatGet    = 0x1411 // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_STAT_GET)
	cmdStatDel    = 0x1412 // RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_STAT_DEL)

	attrDevIndex     = 1  // RDMA_NLDEV_ATTR_DEV_INDEX
	attrDevName      = 2  // RDMA_NLDEV_ATTR_DEV_NAME
	attrPortIndex    = 3  // RDMA_NLDEV_ATTR_PORT_INDEX
	attrResQP        = 19 // RDMA_NLDEV_ATTR_RES_QP
	attrQPNumber     = 21 // RDMA_NLDEV_ATTR_RES_LQPN
	attrNetdevIndex  = 50 // RDMA_NLDEV_ATTR_NDEV_INDEX
	attrChardevType  = 69 // RDMA_NLDEV_ATTR_CHARDEV_TYPE
	attrChardevName  = 70 // RDMA_NLDEV_ATTR_CHARDEV_NAME
	attrChardevABI   = 71 // RDMA_NLDEV_ATTR_CHARDEV_ABI
	attrChardev      = 72 // RDMA_NLDEV_ATTR_CHARDEV
	attrDriverID     = 73 // RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID
	attrStatMode     = 74 // RDMA_NLDEV_ATTR_STAT_MODE
	attrStatRes      = 75 // RDMA_NLDEV_ATTR_STAT_RES
	attrCounterSets  = 77 // RDMA_NLDEV_ATTR_STAT_COUNTER
	attrCounterSet   = 78 // RDMA_NLDEV_ATTR_STAT_COUNTER_ENTRY
	attrCounterSetID = 79 // RDMA_NLDEV_ATTR_STAT_COUNTER_ID
	attrCounters     = 80 // RDMA_NLDEV_ATTR_STAT_HWCOUNTERS
	attrCounter      = 81 // RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY
	attrCounterName  = 82 // RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME
	attrCounterValue = 83 // RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE

	modeManual = 2 // RDMA_COUNTER_MODE_MANUAL
)

// The kernel's numbers for providers.
const (
	DriverMLX5 = 1  // RDMA_DRIVER_MLX5
	DriverHNS  = 12 // RDMA_DRIVER_HNS
	DriverMANA = 20 // RDMA_DRIVER_ERDMA + 1 /* RDMA_DRIVER_MANA, from Linux 6.2 */
)
