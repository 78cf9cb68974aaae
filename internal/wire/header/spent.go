package header

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// blank is the frame of every spent packet: an IPv4 header with no addresses.
var blank = [packet.EthernetSize + packet.IPv6Size + packet.UDPSize]byte{12: packet.TypeIPv4 >> 8, packet.EthernetSize: 0x45}

// Spend empties a packet whose frame has gone to a send ring, so that nothing
// reaches the frame through it. It is then not UDP, and has no payload.
func Spend(d *packet.Desc) {
	d.Frame = mem.AddrOf(&blank)
	d.PayloadAt = packet.EthernetSize + packet.IPv4Size
	d.PayloadLen = 0
	d.Trailer = 0
	d.IPAt = packet.EthernetSize
	d.UDPAt = 0
	d.Encap = packet.Plain
}

// IsSpent reports whether Spend has emptied a packet.
func IsSpent(d *packet.Desc) bool { return d.Frame == mem.AddrOf(&blank) }
