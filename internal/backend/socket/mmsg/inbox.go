package mmsg

import (
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// InboxSize is the most messages that one Receive takes.
const InboxSize = 64

// An Inbox is the arguments and results of recvmmsg.
type Inbox struct {
	headers  [InboxSize]header
	iovecs   [InboxSize]iovec
	names    [InboxSize]Name
	controls [InboxSize]arrivalControl
	used     int
}

// arrivalControl has room for an in6_pktinfo, a segment size, a traffic class, a TTL and a time.
type arrivalControl [144]byte

// Init gives message i the room bytes at first+i*stride.
func (in *Inbox) Init(first, stride uintptr, room int) {
	for i := range in.headers {
		in.iovecs[i] = iovec{first + uintptr(i)*stride, uint64(room)}
		in.headers[i] = header{name: mem.AddrOf(&in.names[i]), iov: mem.AddrOf(&in.iovecs[i]), iovLen: 1, control: mem.AddrOf(&in.controls[i])}
	}
	in.used = InboxSize
}

// Receive takes waiting messages, and returns how many. An error consumes no
// message, so it counts as none.
func (in *Inbox) Receive(fd int) int {
	for i := range in.headers[:in.used] {
		in.headers[i].nameLen, in.headers[i].controlLen = uint32(len(Name{})), uint64(len(arrivalControl{}))
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(fd), mem.AddrOf(&in.headers), InboxSize, unix.MSG_DONTWAIT, 0, 0)
	in.used = int(n)
	if errno != 0 {
		in.used = 0
	}
	return in.used
}

// Len returns the size of message i.
func (in *Inbox) Len(i int) int { return int(in.headers[i].length) }

// Cut reports whether message i was larger than its room.
func (in *Inbox) Cut(i int) bool { return in.headers[i].flags&unix.MSG_TRUNC != 0 }

// From returns the source of message i.
func (in *Inbox) From(i int) *Name { return &in.names[i] }

// HasControl reports whether message i came with control messages.
func (in *Inbox) HasControl(i int) bool { return in.headers[i].controlLen != 0 }

// An Arrival is what control messages tell. IPv4 addresses are as a
// little-endian load reads them.
type Arrival struct {
	Dst6         [16]byte
	Dst4         uint32
	Local4       uint32 // differs from Dst4 unless that is unicast
	Link         int32
	Segment      int32 // the size of the datagrams that were coalesced
	TrafficClass uint8
	TTL          uint8
	UnixNano     uint64
}

// Arrival sets those fields of a that message i has control messages for.
func (in *Inbox) Arrival(i int, a *Arrival) {
	const (
		pktinfo4 = unix.SOL_IP | unix.IP_PKTINFO<<32
		pktinfo6 = unix.SOL_IPV6 | unix.IPV6_PKTINFO<<32
		tos      = unix.SOL_IP | unix.IP_TOS<<32
		class    = unix.SOL_IPV6 | unix.IPV6_TCLASS<<32
		ttl      = unix.SOL_IP | unix.IP_TTL<<32
		hops     = unix.SOL_IPV6 | unix.IPV6_HOPLIMIT<<32
		stamp    = unix.SOL_SOCKET | unix.SCM_TIMESTAMPNS<<32
		gro      = unix.SOL_UDP | unix.UDP_GRO<<32
	)
	for b := in.controls[i][:in.headers[i].controlLen]; len(b) >= cmsgHeader; {
		length, data := le.Uint64(b), b[cmsgHeader:]
		switch kind := le.Uint64(b[8:]); {
		case kind == pktinfo4 && len(data) >= unix.SizeofInet4Pktinfo:
			a.Link, a.Local4, a.Dst4 = int32(le.Uint32(data)), le.Uint32(data[4:]), le.Uint32(data[8:])
		case kind == pktinfo6 && len(data) >= unix.SizeofInet6Pktinfo:
			a.Dst6, a.Link = [16]byte(data), int32(le.Uint32(data[16:]))
		case (kind == tos || kind == class) && len(data) >= 1:
			a.TrafficClass = data[0]
		case (kind == ttl || kind == hops) && len(data) >= 1:
			a.TTL = data[0]
		case kind == stamp && len(data) >= 16:
			a.UnixNano = le.Uint64(data)*1e9 + le.Uint64(data[8:])
		case kind == gro && len(data) >= 4:
			a.Segment = int32(le.Uint32(data))
		}
		if length < cmsgHeader || length > uint64(len(b)) || cmsgSpace(length) >= uint64(len(b)) {
			return
		}
		b = b[cmsgSpace(length):]
	}
}
