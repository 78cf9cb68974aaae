// Package control reads and writes the control messages of Linux's UDP sockets, for
// a connection that stands in for one.
package control

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

var native = binary.NativeEndian

// Sending is what the control messages of a sendmsg ask for.
type Sending struct {
	Source  netip.Addr
	Marks   packet.Marks
	Segment int // the size of the datagrams to cut the data into, or 0
}

// Parse returns EINVAL, as the kernel does, for a message that is unknown or unsound.
func Parse(messages []byte) (s Sending, err error) {
	for len(messages) > 0 {
		if len(messages) < unix.SizeofCmsghdr {
			return s, unix.EINVAL
		}
		length := native.Uint64(messages)
		if length < unix.SizeofCmsghdr || length > uint64(len(messages)) {
			return s, unix.EINVAL
		}
		data := messages[unix.SizeofCmsghdr:length]
		if !s.take(kind{native.Uint32(messages[8:]), native.Uint32(messages[12:])}, data) {
			return s, unix.EINVAL
		}
		messages = messages[min(unix.CmsgSpace(len(data)), len(messages)):]
	}
	return s, nil
}

type kind struct{ level, name uint32 }

var (
	info4, info6   = kind{unix.SOL_IP, unix.IP_PKTINFO}, kind{unix.SOL_IPV6, unix.IPV6_PKTINFO}
	class4, class6 = kind{unix.SOL_IP, unix.IP_TOS}, kind{unix.SOL_IPV6, unix.IPV6_TCLASS}
	ttl4, ttl6     = kind{unix.SOL_IP, unix.IP_TTL}, kind{unix.SOL_IPV6, unix.IPV6_HOPLIMIT}
	segment        = kind{unix.SOL_UDP, unix.UDP_SEGMENT}
)

func (s *Sending) take(k kind, data []byte) (ok bool) {
	switch {
	case k == info4 && len(data) == unix.SizeofInet4Pktinfo:
		s.Marks.Link = int32(native.Uint32(data))
		s.Source = netip.AddrFrom4([4]byte(data[4:]))
	case k == info6 && len(data) == unix.SizeofInet6Pktinfo:
		s.Source = netip.AddrFrom16([16]byte(data)).Unmap()
		s.Marks.Link = int32(native.Uint32(data[16:]))
	case k == class4 && len(data) == 1:
		s.Marks.Class = data[0]
	case (k == class4 || k == class6) && len(data) == 4 && native.Uint32(data) <= 0xff:
		s.Marks.Class = uint8(native.Uint32(data))
	case (k == ttl4 || k == ttl6) && len(data) == 4 && native.Uint32(data) <= 0xff:
		s.Marks.TTL = uint8(native.Uint32(data))
	case k == segment && len(data) == 2:
		s.Segment = int(native.Uint16(data))
	default:
		return false
	}
	if s.Source.IsUnspecified() {
		s.Source = netip.Addr{}
	}
	return true
}

// Options are those of a socket's that a stand-in obeys, for one IP version.
type Options struct{ Info, Class, TTL, DontFragment bool }

// OptionsOf reads a socket's options. One that it does not have counts as off.
func OptionsOf(fd int) (v4, v6 Options) {
	get := func(level, name int) int {
		value, err := unix.GetsockoptInt(fd, level, name)
		if err != nil {
			return 0
		}
		return value
	}
	forbidsFragments := func(mode int) bool { return mode == unix.IP_PMTUDISC_DO || mode == unix.IP_PMTUDISC_PROBE }
	v4 = Options{
		Info:         get(unix.SOL_IP, unix.IP_PKTINFO) != 0,
		Class:        get(unix.SOL_IP, unix.IP_RECVTOS) != 0,
		TTL:          get(unix.SOL_IP, unix.IP_RECVTTL) != 0,
		DontFragment: forbidsFragments(get(unix.SOL_IP, unix.IP_MTU_DISCOVER)),
	}
	v6 = Options{
		Info:         get(unix.SOL_IPV6, unix.IPV6_RECVPKTINFO) != 0,
		Class:        get(unix.SOL_IPV6, unix.IPV6_RECVTCLASS) != 0,
		TTL:          get(unix.SOL_IPV6, unix.IPV6_RECVHOPLIMIT) != 0,
		DontFragment: forbidsFragments(get(unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER)),
	}
	return v4, v6
}

// Write fills room as recvmsg would for a datagram to dst. It returns the bytes
// used, and MSG_CTRUNC if a message was left out.
func Write(room []byte, o Options, dst netip.Addr, marks packet.Marks) (n, flags int) {
	w := writer{room: room}
	var data [unix.SizeofInet6Pktinfo]byte
	number := func(value uint8) []byte { return native.AppendUint32(data[:0], uint32(value)) }
	if dst.Is4() {
		native.PutUint32(data[:], uint32(marks.Link))
		*(*[4]byte)(data[4:]) = dst.As4()
		*(*[4]byte)(data[8:]) = dst.As4()
		w.putIf(o.Info, info4, data[:unix.SizeofInet4Pktinfo])
		w.putIf(o.TTL, ttl4, number(marks.TTL))
		w.putIf(o.Class, class4, []byte{marks.Class})
		return w.used, w.flags
	}
	*(*[16]byte)(data[:]) = dst.As16()
	native.PutUint32(data[16:], uint32(marks.Link))
	w.putIf(o.Info, info6, data[:])
	w.putIf(o.TTL, ttl6, number(marks.TTL))
	w.putIf(o.Class, class6, number(marks.Class))
	return w.used, w.flags
}

type writer struct {
	room        []byte
	used, flags int
}

func (w *writer) putIf(wanted bool, k kind, data []byte) {
	if !wanted {
		return
	}
	space := unix.CmsgSpace(len(data))
	if w.used+space > len(w.room) {
		w.flags = unix.MSG_CTRUNC
		return
	}
	b := w.room[w.used:][:space]
	clear(b)
	native.PutUint64(b, uint64(unix.CmsgLen(len(data))))
	native.PutUint32(b[8:], k.level)
	native.PutUint32(b[12:], k.name)
	copy(b[unix.SizeofCmsghdr:], data)
	w.used += space
}
