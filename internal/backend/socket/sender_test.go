package socket

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestRandomBatchesArriveInOrder(t *testing.T) {
	testutil.NoLeaks(t)
	r, random := newRig(t, backend.Config{Tiles: 2}, Options{}), rand.New(rand.NewPCG(1, 2))
	own, s := r.listen(loopback4), r.Sender(1)
	conns := []*net.UDPConn{bound(t, loopback4), bound(t, loopback4)}
	total := 0
	for range 100 {
		src := []netip.AddrPort{own, anySource}[random.IntN(2)]
		want := map[*net.UDPConn][][]byte{}
		for range 4 {
			conn, size := conns[random.IntN(2)], []int{0, 1, 100, 1472}[random.IntN(4)]
			for range random.IntN(15) {
				total++
				want[conn] = append(want[conn], pattern(size, total))
				testutil.Check(t, s.Send(src, nameOf(conn), pattern(size, total)))
			}
		}
		s.Flush()
		for conn, payloads := range want {
			for _, payload := range payloads {
				if got, from := receive(t, conn); !bytes.Equal(got, payload) || (from == own) != (src == own) {
					t.Fatalf("%d bytes from %v, want %d from %v", len(got), from, len(payload), src)
				}
			}
		}
	}
	if s.Sent != uint64(total) || s.Failed != 0 || s.Pending() != 0 {
		t.Errorf("of %d: %d sent, %d failed, %d pending", total, s.Sent, s.Failed, s.Pending())
	}
}

func TestRefusedDatagramsAreNotCounted(t *testing.T) {
	s := newRig(t, backend.Config{}, Options{}).Sender(0)
	for i, c := range [][2]error{
		{s.Send(anySource, addrPort("127.0.0.1:9"), make([]byte, 65508)), unix.EMSGSIZE},
		{s.Send(anySource, addrPort("[::1]:9"), make([]byte, 65528)), unix.EMSGSIZE},
		{s.SendGRE(loopback4, loopback4, make([]byte, 65516)), unix.EMSGSIZE},
		{s.Send(anySource, addrPort("127.0.0.1:0"), nil), unix.EDESTADDRREQ},
		{s.SendGRE(loopback4, netip.Addr{}, nil), unix.EDESTADDRREQ},
	} {
		if !errors.Is(c[0], c[1]) {
			t.Errorf("case %d: %v, want %v", i, c[0], c[1])
		}
	}
	if s.Flush(); s.Sent+s.Failed != 0 {
		t.Errorf("%d sent, %d failed", s.Sent, s.Failed)
	}
}

func TestReleaseSendsWhatIsQueued(t *testing.T) {
	r, conn := newRig(t, backend.Config{}, Options{}), bound(t, loopback4)
	own, s := r.listen(loopback4), r.Sender(0)
	testutil.Check(t, s.Send(own, nameOf(conn), nil))
	r.steer()
	testutil.Check(t, s.Send(own, nameOf(conn), nil))
	s.Flush()
	_, first := receive(t, conn)
	if receive(t, conn); first != own || s.Sent != 2 {
		t.Errorf("from %v, want %v; %d sent", first, own, s.Sent)
	}
}

func TestSourcesAndSizesOverALink(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	testutil.Sh(t, "ip address add 198.18.0.77/24 dev eth0 && ip address add fd00::77/64 dev eth0 nodad && ip address add fe80::77/64 dev eth0 nodad")
	peer.Sh("ip address add fe80::1/64 dev wire nodad")
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{testutil.HostLink}})
	r.steer("udp:9000")
	s, conn := r.Sender(0), inPeer(t, peer, "::")
	for _, c := range [][3]string{
		{"198.18.0.77", "198.18.0.1", "198.18.0.77"}, {"0.0.0.0", "198.18.0.1", "198.18.0.2"},
		{"198.18.0.255", "198.18.0.1", "198.18.0.2"}, {"239.1.1.1", "198.18.0.1", "198.18.0.2"},
		{"fd00::77", "fd00::1", "fd00::77"}, {"fd00::2", "fd00::1", "fd00::2"}, {"fe80::77", "fe80::1", "fe80::77"},
	} {
		for _, size := range []int{10, 4000, 20} {
			for i := range 3 {
				testutil.Check(t, s.Send(netip.AddrPortFrom(addr(c[0]), 9000), netip.AddrPortFrom(addr(c[1]), nameOf(conn).Port()), pattern(size, i)))
			}
			s.Flush()
			for i := range 3 {
				got, from := receive(t, conn)
				if !bytes.Equal(got, pattern(size, i)) || from.Port() != 9000 || from.Addr().Unmap().WithZone("") != addr(c[2]) {
					t.Errorf("%v: %d of %d bytes, from %v", c, len(got), size, from)
				}
			}
		}
	}
}

func TestDeadDestinationsCostLiveOnesNothing(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	var live *rig
	peer.Do(func() error {
		live = newRig(t, backend.Config{}, Options{})
		live.steer("udp:9000")
		return nil
	})
	s := newRig(t, backend.Config{}, Options{}).Sender(0)
	targets := []string{"198.18.0.1:9000", "198.18.0.50:9000", "198.19.0.1:9000", "198.18.0.51:9000"} // live, silent, no route, silent
	const rounds = 3000
	for i := range rounds {
		for _, to := range targets {
			testutil.Check(t, s.Send(anySource, addrPort(to), pattern(500+i%2, i)))
		}
		if i == 0 {
			s.Flush()
			live.expect(1) // its neighbour is known from here on
			// Such are an ordinary user's buffers on many hosts.
			for _, o := range s.own {
				testutil.Check(t, unix.SetsockoptInt(o.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 106496))
			}
		}
	}
	s.Flush()
	if live.expect(rounds - 1); s.Failed < rounds || s.Sent+s.Failed != 4*rounds {
		t.Errorf("%d sent, %d failed", s.Sent, s.Failed)
	}
}
