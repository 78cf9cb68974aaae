package socket

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func requireError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

func (r *rig) warned(words string) bool {
	return strings.Contains(strings.Join(r.Info().Warnings, "\n"), words)
}

func TestSourcesOfAGroup(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{testutil.HostLink}})
	from := func(group string, sources int) (rules []string) {
		for i := range sources {
			rules = append(rules, fmt.Sprintf("udp:%s:9000,src=198.18.0.%d", group, 10+i))
		}
		return rules
	}
	requireIncluded := func(want int) {
		t.Helper()
		if filters := testutil.Sh(t, "awk '$5 == 1' /proc/net/mcfilter"); strings.Count(filters, "\n") != want {
			t.Errorf("want %d sources:\n%s", want, filters)
		}
	}
	testutil.Sh(t, "echo 3 >/proc/sys/net/ipv4/igmp_max_msf")
	r.steer(from("232.1.1.1", 3)...)
	requireError(t, r.try(from("232.1.1.1", 4)...), "net.ipv4.igmp_max_msf")
	requireIncluded(3)
	if r.warned("src=") || r.warned("igmp_max_msf") {
		t.Errorf("warnings: %q", r.Info().Warnings)
	}
	r.steer(append(from("232.1.1.1", 2), "udp:232.1.1.1:9000,src=198.19.0.0/24")...)
	requireIncluded(0)
	r.steer(from("232.1.1.1", 2)...)
	requireIncluded(2)
	r.steer(from("239.1.1.1", 4)...) // routers honour a join of this one for every source
	requireIncluded(0)
	if !r.warned("src=ADDRESS") || !r.warned("igmp_max_msf") {
		t.Errorf("warnings: %q", r.Info().Warnings)
	}
}

func TestTooManyPortsAreRefusedUnopened(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{Tiles: 2}, Options{})
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1000, Max: 1000}))
	requireError(t, r.try("udp:5000-5299"), "at least 1200 sockets")
	r.steer("udp:0.0.0.0:5000-5299")
}

func TestAKernelDeviceHasTheTunnelsPort(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{}, Options{})
	testutil.Sh(t, "ip link add overlay type vxlan id 1 dstport 4789 && ip link set overlay up")
	err := r.try("vxlan")
	requireError(t, err, "vxlan device overlay")
	if !errors.Is(err, host.ErrInUse) {
		t.Errorf("got %v", err)
	}
}

func TestATentativeLinkLocalAddress(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.Sh(t, "ip link add near type veth peer name far && ip link set near up && ip address add fe80::7/64 dev near && ip address show near | grep tentative")
	newRig(t, backend.Config{}, Options{}).steer("udp:[fe80::7]:9000")
}

func TestARuleMovesBetweenTilesWithItsPackets(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{Tiles: 3}, Options{})
	to := netip.AddrPortFrom(loopback4, 9000)
	const senders = 40
	tilesAfter := func(rule string) map[int]bool {
		for range senders {
			send(bound(t, loopback4), to, 1, nil)
		}
		r.steer(rule)
		tiles := map[int]bool{}
		for _, p := range r.expect(senders) {
			tiles[p.tile] = true
		}
		return tiles
	}
	r.steer("udp:9000")
	for _, tile := range []int{2, 1} {
		if got := tilesAfter(fmt.Sprint("udp:9000,tile=", tile)); len(got) != 1 || !got[tile] {
			t.Errorf("tile=%d: %v", tile, got)
		}
	}
	requireError(t, r.try("udp:9000,tile=1,src=127.0.0.1", "udp:9000,tile=2,src=127.0.0.2"), "share the socket")
	requireError(t, r.try("udp:9001,tile=3"), "from 0 to 2")
	if got := tilesAfter("udp:9000"); len(got) < 2 {
		t.Errorf("with no tile=: %v", got)
	}
}

func TestPacketsTellTheirPortAndClass(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{testutil.HostLink, "lo"}})
	r.steer("udp:9000,if=lo")
	testutil.Check(t, r.AskForTrafficClass())
	const class = 46 << 2
	for _, ip := range []netip.Addr{loopback4, netip.IPv6Loopback()} {
		conn := bound(t, ip)
		setClass(t, conn, class)
		send(conn, netip.AddrPortFrom(ip, 9000), 1, nil)
		if port, known := r.expect(1)[0].flags.Port(); port != 1 || !known {
			t.Errorf("%v: port %d, %v", ip, port, known)
		}
		frame := r.burst.Descs[0].Bytes()
		header := frame[packet.EthernetSize:]
		if ip.Is4() && (header[1] != class || packet.Fold(packet.Sum(header[:packet.IPv4Size], 0)) != 0xffff) || ip.Is6() && be.Uint16(header)>>4&0xff != class {
			t.Errorf("%v: % x", ip, header)
		}
	}
}

func setClass(t *testing.T, conn *net.UDPConn, class int) {
	level, option := unix.SOL_IP, unix.IP_TOS
	if nameOf(conn).Addr().Is6() {
		level, option = unix.SOL_IPV6, unix.IPV6_TCLASS
	}
	testutil.Check(t, testutil.Must(conn.SyscallConn()).Control(func(fd uintptr) {
		testutil.Check(t, unix.SetsockoptInt(int(fd), level, option, class))
	}))
}

// The kernel here may have no VLAN devices, so the table of links says that loopback is one.
func TestMadeUpHeadersHaveTheLinksTag(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{}, Options{})
	r.steer("udp:9000,vlan=7")
	r.unfollow()
	r.links.Store(newLinkTable([]host.Link{{Index: 1, VLAN: 7}}, &r.opts))
	for _, ip := range []netip.Addr{loopback4, netip.IPv6Loopback()} {
		to := netip.AddrPortFrom(ip, 9000)
		send(bound(t, ip), to, 1, []byte("tagged"))
		got := r.expect(1)[0]
		var h packet.Headers
		if reason := h.Parse(r.burst.Descs[0].Bytes()); got.vlan != 7 || got.dst != to || string(got.payload) != "tagged" || reason != drop.None {
			t.Errorf("%+v, %v", got, reason)
		}
	}
}

// GRO was on before a rule named the tunnel, so its datagrams can come coalesced.
func TestCoalescedTunnelPackets(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{}, Options{GRO: true})
	r.steer("udp:4789")
	r.steer("vxlan/udp:9000")
	const outerSize = 42
	var run []byte
	for i := range 5 {
		run = append(run, testframe.Spec{Tunnel: testframe.VXLAN, Payload: pattern(30, i)}.Build()[outerSize:]...)
	}
	conn := bound(t, loopback4)
	testutil.Check(t, testutil.Must(conn.SyscallConn()).Control(func(fd uintptr) {
		testutil.Check(t, unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, len(run)/5))
	}))
	send(conn, netip.AddrPortFrom(loopback4, 4789), 1, run)
	for i, p := range r.expect(5) {
		if p.encap != packet.VXLAN || string(p.payload) != string(pattern(30, i)) {
			t.Errorf("%d: %+v", i, p)
		}
	}
}
