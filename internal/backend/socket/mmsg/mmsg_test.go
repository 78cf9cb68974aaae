package mmsg

import (
	"bytes"
	"net/netip"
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

func TestSourceControlMessages(t *testing.T) {
	v4, v6 := netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("fd00::2")
	for from, want := range map[netip.Addr][]byte{
		v4: unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: v4.As4()}),
		v6: unix.PktInfo6(&unix.Inet6Pktinfo{Addr: v6.As16(), Ifindex: 3}),
	} {
		o := new(Outbox)
		o.Start(from, netip.AddrPortFrom(from, 9), 3)
		if got := o.controls[0][:o.headers[0].controlLen]; !bytes.Equal(got, want) {
			t.Errorf("from %v: % x, want % x", from, got, want)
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
		if in.Arrival(0, &a); len(b) <= cmsgHeader && a != (Arrival{}) {
			t.Errorf("%+v from %d bytes", a, len(b))
		}
	})
}
