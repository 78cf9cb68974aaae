//go:build !linux

package engine

import "net"

// withControlMessages adds nothing, since the control messages are Linux's.
func withControlMessages(c *PacketConn) (net.PacketConn, error) { return c, nil }
