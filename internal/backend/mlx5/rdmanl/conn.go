// Package rdmanl lists RDMA devices and reads their counters by NETLINK_RDMA.
package rdmanl

import (
	"fmt"

	"github.com/mdlayher/netlink"

	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/host"
)

// A Conn is a NETLINK_RDMA socket.
type Conn struct{ host.Netlink }

// Dial opens a socket. It fails where the kernel has not loaded ib_core.
func Dial(k sys.Kernel) (*Conn, error) {
	socket, err := k.DialRDMA()
	if err != nil {
		return nil, fmt.Errorf("opening RDMA netlink: %w", err)
	}
	return &Conn{socket}, nil
}

// A reply holds the attributes that we use, of any message.
type reply struct {
	device, port, netdev, driver, counterSet uint32
	deviceName, nodeName                     string
	abi, deviceNumber                        uint64
	counters                                 map[string]uint64
	counterSets                              []reply
}

// ask never sets netlink.Acknowledge: the acknowledgement would follow the
// reply, unread, and fail the next request's sequence check.
func (c *Conn) ask(what string, command netlink.HeaderType, flags netlink.HeaderFlags, fill func(*netlink.AttributeEncoder)) ([]reply, error) {
	encoder := netlink.NewAttributeEncoder()
	fill(encoder)
	data, err := encoder.Encode()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	messages, err := c.Execute(netlink.Message{Header: netlink.Header{Type: command, Flags: netlink.Request | flags}, Data: data})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	if flags&netlink.Dump == 0 && len(messages) != 1 {
		return nil, fmt.Errorf("%s: %d replies instead of one", what, len(messages))
	}
	replies := make([]reply, len(messages))
	for i, m := range messages {
		decoder, err := netlink.NewAttributeDecoder(m.Data)
		if err == nil {
			err = replies[i].decode(decoder)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: reading the reply: %w", what, err)
		}
	}
	return replies, nil
}

func (r *reply) decode(d *netlink.AttributeDecoder) error {
	for d.Next() {
		switch d.Type() {
		case attrDevIndex:
			r.device = d.Uint32()
		case attrDevName:
			r.deviceName = d.String()
		case attrPortIndex:
			r.port = d.Uint32()
		case attrNetdevIndex:
			r.netdev = d.Uint32()
		case attrChardevName:
			r.nodeName = d.String()
		case attrChardevABI:
			r.abi = d.Uint64()
		case attrChardev:
			r.deviceNumber = d.Uint64()
		case attrDriverID:
			r.driver = d.Uint32()
		case attrCounterSetID:
			r.counterSet = d.Uint32()
		case attrCounters:
			r.counters = map[string]uint64{}
			eachNested(d, attrCounter, r.decodeCounter)
		case attrCounterSets:
			eachNested(d, attrCounterSet, func(d *netlink.AttributeDecoder) error {
				var set reply
				err := set.decode(d)
				r.counterSets = append(r.counterSets, set)
				return err
			})
		}
	}
	return d.Err()
}

// eachNested skips attributes of other types, such as padding.
func eachNested(d *netlink.AttributeDecoder, kind uint16, decode func(*netlink.AttributeDecoder) error) {
	d.Nested(func(d *netlink.AttributeDecoder) error {
		for d.Next() {
			if d.Type() == kind {
				d.Nested(decode)
			}
		}
		return d.Err()
	})
}

func (r *reply) decodeCounter(d *netlink.AttributeDecoder) error {
	var name string
	var value uint64
	for d.Next() {
		switch d.Type() {
		case attrCounterName:
			name = d.String()
		case attrCounterValue:
			value = d.Uint64()
		}
	}
	r.counters[name] = value
	return d.Err()
}
