package tile

import (
	"net/netip"

	"github.com/millrace-io/millrace/internal/datapath/send"
)

// The errors of sending. A packet that gets one is also counted among the
// engine's send drops, as is one that the device or the kernel refuses later.
var (
	ErrQueueFull = send.ErrQueueFull
	// ErrTooLarge is for a payload over 65,507 bytes (65,527 on IPv6).
	ErrTooLarge = send.ErrTooLarge
	// ErrUnreachable is for an invalid address or port 0, and for a reply to a
	// packet that has no sender: one that is mirrored by ERSPAN, or is not UDP.
	ErrUnreachable = send.ErrUnreachable
)

// Reply answers a packet the way it came: to its sender, from the address that
// it was sent to, with the same VLAN tags and GRE tunnel. It needs no route. The
// packet may be one kept from an earlier batch of the same engine.
//
// The payload is copied, and leaves after the handler returns. Reply never
// blocks. A reply over the MTU goes through the kernel, which fragments it.
func (b *Batch) Reply(p *Packet, payload []byte) error { return b.inner().Reply(&p.desc, payload) }

// Send sends a datagram for each payload, from the flow's port and by the
// kernel's routes. Many at once cost far less than one at a time. What cannot
// leave by the engine's interface, or not yet, goes through a kernel socket.
//
// The payloads are copied, and Send never blocks. It tries them all, and returns
// the first error.
func (b *Batch) Send(dst netip.AddrPort, payloads ...[]byte) error {
	return b.inner().Send(dst, payloads)
}
