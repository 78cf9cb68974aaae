package mmsg

import (
	"bytes"
	"math/rand/v2"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestSourceControlMessages(t *testing.T) {
	v4, v6 := netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("fd00::2")
	for _, c := range []struct {
		from, to netip.Addr
		want     []byte
	}{
		{v4, v4, unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: v4.As4()})},
		{v6, v6, unix.PktInfo6(&unix.Inet6Pktinfo{Addr: v6.As16(), Ifindex: 3})},
		{netip.Addr{}, netip.MustParseAddr("239.1.1.1"), unix.PktInfo4(&unix.Inet4Pktinfo{Ifindex: 3})},
		{netip.Addr{}, netip.MustParseAddr("ff05::1"), unix.PktInfo6(&unix.Inet6Pktinfo{Ifindex: 3})},
		{netip.Addr{}, v4, nil},
	} {
		b := new(Batch)
		b.To(c.from, netip.AddrPortFrom(c.to, 9), 3)
		b.Add(nil)
		if got := b.paths[0].control[:b.headers[0].controlLen]; !bytes.Equal(got, c.want) {
			t.Errorf("from %v to %v: % x, want % x", c.from, c.to, got, c.want)
		}
	}
}

// newBatch returns a batch with a socket, and a path to a receiver on loopback.
func newBatch(t *testing.T) (b *Batch, fd int, receiver *net.UDPConn) {
	b = mem.At[Batch](mem.Addr(testutil.Mapped(t, int(reflect.TypeFor[Batch]().Size()))))
	fd = testutil.Must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
	receiver = testutil.Must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() {
		unix.Close(fd)
		receiver.Close()
	})
	testutil.Check(t, receiver.SetReadDeadline(time.Now().Add(time.Minute)))
	b.GSO = CanSegment(fd)
	b.To(netip.Addr{}, receiver.LocalAddr().(*net.UDPAddr).AddrPort(), 0)
	return b, fd, receiver
}

func TestDatagramsKeepTheirBoundaries(t *testing.T) {
	b, fd, receiver := newBatch(t)
	random, data, room := rand.New(rand.NewPCG(1, 2)), testutil.Mapped(t, 1<<16), make([]byte, 100)
	for i := range data {
		data[i] = byte(random.Uint32())
	}
	for range 200 {
		b.Reset()
		var want [][]byte
		for rest := data; len(want) < 70; {
			size := []int{0, 1, 30, 31}[random.IntN(4)]
			for range random.IntN(70) {
				rest = rest[random.IntN(2):]
				want = append(want, rest[:size])
				b.Add(rest[:size])
				rest = rest[size:]
			}
		}
		if n, errno := b.Send(fd); n != len(want) || errno != 0 || b.Pending() {
			t.Fatalf("sent %d of %d: %v", n, len(want), errno)
		}
		for i := range want {
			if got := room[:testutil.Must(receiver.Read(room))]; !bytes.Equal(got, want[i]) {
				t.Fatalf("datagram %d is % x, want % x", i, got, want[i])
			}
		}
	}
}

func TestRunsAndLimits(t *testing.T) {
	b, _, _ := newBatch(t)
	data := testutil.Mapped(t, 1<<16)
	for _, size := range slices.Concat(slices.Repeat([]int{10}, 66), []int{9, 9, 10, 0, 0, 30000, 30000, 30000, 65507, 1}) {
		b.Add(data[:size])
	}
	var runs []int
	for b.Pending() {
		runs = append(runs, b.Skip())
	}
	if want := []int{64, 3, 1, 1, 1, 1, 2, 1, 1, 1}; !slices.Equal(runs, want) {
		t.Errorf("messages of %v datagrams, want %v", runs, want)
	}
	b.Reset()
	added := 0
	for b.Add(data[:1]) {
		added++
	}
	if added != BatchSize {
		t.Errorf("the batch took %d pieces", added)
	}
}

func TestGSOIsGivenUpAndTriedAgain(t *testing.T) {
	b, fd, _ := newBatch(t)
	testutil.Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1)) // GSO needs checksums
	data := testutil.Mapped(t, 100)
	sendTwo := func() (int, unix.Errno) {
		b.Reset()
		b.Add(data)
		b.Add(data)
		return b.Send(fd)
	}
	if _, errno := sendTwo(); !b.FallBack(errno) || b.Pending() {
		t.Fatalf("no fallback after %v", errno)
	}
	for range gsoRetryAfter / 2 {
		if n, errno := sendTwo(); n != 2 || b.Last() != 1 {
			t.Fatalf("%d sent singly: %v", n, errno)
		}
	}
	testutil.Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 0))
	if n, errno := sendTwo(); n != 2 || b.Last() != 2 {
		t.Errorf("%d sent, and not as one message: %v", n, errno)
	}
}
