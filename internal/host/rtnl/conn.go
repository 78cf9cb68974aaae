package rtnl

import "github.com/mdlayher/netlink"

// Conn is a netlink socket.
type Conn interface {
	Execute(request netlink.Message) ([]netlink.Message, error)
	Close() error
}
