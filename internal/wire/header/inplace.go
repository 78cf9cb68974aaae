package header

import (
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// maxHead bounds the received headers of a packet that is sent in place. It keeps
// a short frame far from its buffer's end, since mlx5 reads such in whole segments.
const maxHead = 256

// CanOverwrite reports whether headers of some size may be written over a packet's.
func CanOverwrite(d *packet.Desc, size int) bool {
	return d.Flags&(packet.ViaKernel|packet.Kept) == 0 && int(d.PayloadAt) >= size && d.PayloadAt <= maxHead
}

// ForwardInPlace is Forward over the packet's own headers, which CanOverwrite must allow.
func (t *Template) ForwardInPlace(d *packet.Desc, keep Keep, id uint16, can sendring.Offload) sendring.Outgoing {
	offset := int(d.PayloadAt) - t.Size()
	n, used := t.Forward(d.Bytes()[offset:], d, keep, id, can)
	return sendring.Outgoing{Len: uint32(n), Offload: used, Offset: uint16(offset)}
}

// A Scratch holds a packet's headers while its reply is written over them. It must
// not be on a stack, which could move.
type Scratch [maxHead]byte

// ReplyInPlace is Reply over the packet's own headers, with its own payload. It
// reports false, and changes nothing, for a tunnel or for what Reply refuses.
func (s *Scratch) ReplyInPlace(d *packet.Desc, own *Own, room int, can sendring.Offload) (o sendring.Outgoing, ok bool) {
	if d.Encap != packet.Plain || d.UDPAt == 0 {
		return o, false
	}
	size := int(d.IPAt) + ipSize(d.Src().Addr()) + packet.UDPSize // a reply has no IP options
	if !CanOverwrite(d, size) || size+int(d.PayloadLen) > room {
		return o, false
	}
	copy(s[:], d.Head())
	saved, offset := *d, int(d.PayloadAt)-size
	saved.Frame = mem.AddrOf(s)
	n, used, err := Reply(d.Bytes()[offset:], &saved, d.Payload(), own, can)
	return sendring.Outgoing{Len: uint32(n), Offload: used, Offset: uint16(offset)}, err == nil
}
