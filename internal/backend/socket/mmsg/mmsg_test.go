package mmsg

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestHeaderIsAnMmsghdr(t *testing.T) {
	var h header
	var m unix.Msghdr
	for i, pair := range [][2]uintptr{
		{unsafe.Offsetof(h.nameLen), unsafe.Offsetof(m.Namelen)},
		{unsafe.Offsetof(h.iov), unsafe.Offsetof(m.Iov)},
		{unsafe.Offsetof(h.iovLen), unsafe.Offsetof(m.Iovlen)},
		{unsafe.Offsetof(h.control), unsafe.Offsetof(m.Control)},
		{unsafe.Offsetof(h.controlLen), unsafe.Offsetof(m.Controllen)},
		{unsafe.Offsetof(h.flags), unsafe.Offsetof(m.Flags)},
		{unsafe.Offsetof(h.length), unix.SizeofMsghdr},
		{unsafe.Sizeof(h), unix.SizeofMsghdr + 8},
		{unsafe.Sizeof(iovec{}), unix.SizeofIovec},
	} {
		if pair[0] != pair[1] {
			t.Errorf("check %d: %d, want %d", i, pair[0], pair[1])
		}
	}
}

func FuzzArrival(f *testing.F) {
	f.Add(unix.PktInfo4(&unix.Inet4Pktinfo{Ifindex: 2}))
	f.Add(unix.PktInfo6(&unix.Inet6Pktinfo{Ifindex: 2}))
	in := new(Inbox)
	f.Fuzz(func(t *testing.T, b []byte) {
		in.headers[0].controlLen = uint64(copy(in.controls[0][:], b))
		var a Arrival
		in.Arrival(0, &a)
		if len(b) <= cmsgHeader && a != (Arrival{}) {
			t.Errorf("%+v from %d bytes", a, len(b))
		}
	})
}
