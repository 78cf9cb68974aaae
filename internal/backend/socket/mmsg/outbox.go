package mmsg

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// OutboxSize is the most messages, and the most pieces of data, in an Outbox.
const OutboxSize = 256

// An Outbox is the arguments of sendmmsg.
type Outbox struct {
	messages, pieces int

	headers  [OutboxSize]header
	iovecs   [OutboxSize]iovec
	names    [OutboxSize]Name
	controls [OutboxSize]control
}

// Reset empties the box.
func (o *Outbox) Reset() { o.messages, o.pieces = 0, 0 }

// Len returns the number of messages.
func (o *Outbox) Len() int { return o.messages }

// Start adds an empty message. The kernel chooses the source if from is the
// zero Addr. Link is the zone of a link-local IPv6 address, or the interface for
// multicast.
func (o *Outbox) Start(from netip.Addr, to netip.AddrPort, link int) {
	i := o.messages
	o.messages++
	o.headers[i] = header{
		name: mem.AddrOf(&o.names[i]), nameLen: o.names[i].set(to, link),
		iov: mem.AddrOf(&o.iovecs[o.pieces]), control: mem.AddrOf(&o.controls[i]),
	}
	o.controls[i] = control{}
	multicast := link != 0 && to.Addr().IsMulticast()
	switch {
	case !from.IsValid() && !multicast:
	case to.Addr().Is4():
		info := o.addControl(unix.SOL_IP, unix.IP_PKTINFO, unix.SizeofInet4Pktinfo)
		if multicast {
			le.PutUint32(info, uint32(link))
		}
		source := from.As16()
		copy(info[4:], source[12:])
	default:
		info := o.addControl(unix.SOL_IPV6, unix.IPV6_PKTINFO, unix.SizeofInet6Pktinfo)
		*(*[16]byte)(info) = from.As16()
		le.PutUint32(info[16:], uint32(link))
	}
}

// Append adds mapped data to the last message.
func (o *Outbox) Append(addr uintptr, size int) {
	h := &o.headers[o.messages-1]
	if h.iovLen > 0 {
		if last := &o.iovecs[o.pieces-1]; last.base+uintptr(last.length) == addr {
			last.length += uint64(size)
			return
		}
	}
	o.iovecs[o.pieces] = iovec{addr, uint64(size)}
	o.pieces++
	h.iovLen++
}

// Segment has the kernel cut the last message into datagrams of a size.
func (o *Outbox) Segment(size int) {
	le.PutUint16(o.addControl(unix.SOL_UDP, unix.UDP_SEGMENT, 2), uint16(size))
}

func (o *Outbox) addControl(level, kind uint32, size uint64) (data []byte) {
	h := &o.headers[o.messages-1]
	b := o.controls[o.messages-1][h.controlLen:]
	le.PutUint64(b, cmsgHeader+size)
	le.PutUint32(b[8:], level)
	le.PutUint32(b[12:], kind)
	h.controlLen += cmsgSpace(cmsgHeader + size)
	return b[cmsgHeader:][:size]
}

// Send sends the messages from first on, until one fails, and returns how many
// went. It gives the reason only when the very first fails. Over loopback the
// call does the receiver's work too, which is too long for a raw system call.
func (o *Outbox) Send(fd, first int) (int, unix.Errno) {
	n, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, uintptr(fd), mem.AddrOf(&o.headers[first]), uintptr(o.messages-first), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}
