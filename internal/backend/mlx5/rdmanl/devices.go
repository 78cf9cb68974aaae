package rdmanl

import "github.com/mdlayher/netlink"

// A Port is one port of an RDMA device.
type Port struct {
	Device      string
	DeviceIndex uint32 // 0 is valid
	Number      uint32 // from 1
	Netdev      int    // the interface's index; 0 if there is none in this namespace
}

// A Node is a device's uverbs character device.
type Node struct {
	Name         string // under /dev/infiniband
	DeviceNumber uint64
	ABI          uint64 // the provider's
	Driver       uint32
}

// Ports lists the ports of every device.
func (c *Conn) Ports() ([]Port, error) {
	devices, err := c.ask("listing RDMA devices", cmdGet, netlink.Dump, func(*netlink.AttributeEncoder) {})
	if err != nil {
		return nil, err
	}
	var ports []Port
	for _, d := range devices {
		replies, err := c.ask("listing the ports of "+d.deviceName, cmdPortGet, netlink.Dump, func(e *netlink.AttributeEncoder) {
			e.Uint32(attrDevIndex, d.device)
		})
		if err != nil {
			return nil, err
		}
		for _, p := range replies {
			ports = append(ports, Port{d.deviceName, d.device, p.port, int(p.netdev)})
		}
	}
	return ports, nil
}

// Node finds the uverbs node of a port's device. Asking loads ib_uverbs.
func (c *Conn) Node(p Port) (Node, error) {
	replies, err := c.ask("finding the uverbs node of "+p.Device, cmdGetChardev, 0, func(e *netlink.AttributeEncoder) {
		e.Uint32(attrDevIndex, p.DeviceIndex)
		e.String(attrChardevType, "uverbs")
	})
	if err != nil {
		return Node{}, err
	}
	r := replies[0]
	return Node{r.nodeName, r.deviceNumber, r.abi, r.driver}, nil
}
