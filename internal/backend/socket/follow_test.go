package socket

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
)

// hears sends until a packet arrives.
func (r *rig) hears(from *net.UDPConn, to string) {
	r.t.Helper()
	dst := addrPort(to)
	testutil.Eventually(r.t, "a packet to "+to, func() bool {
		_, _ = from.WriteToUDPAddrPort(nil, dst) // fails until the link is ready
		return slices.ContainsFunc(r.drain(), func(a arrived) bool { return a.dst.Addr() == dst.Addr().WithZone("") })
	})
}

func (r *rig) awaitEvent(kind backend.EventKind, cause error) (event backend.Event) {
	r.t.Helper()
	testutil.Eventually(r.t, string(kind), func() bool {
		select {
		case event = <-r.events:
			return event.Kind == kind && errors.Is(event.Err, cause)
		default:
			return false
		}
	})
	return event
}

func awaitMembership(t *testing.T, link, group string, member bool) {
	t.Helper()
	testutil.Eventually(t, "the membership of "+link, func() bool {
		return strings.Contains(testutil.Sh(t, "ip maddress show dev "+link), " "+group+"\n") == member
	})
}

func TestGroupsAreJoinedAgainOnARecreatedLink(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	// A socket that kept its memberships of old links would have no room for the new.
	testutil.Sh(t, "echo 2 > /proc/sys/net/ipv4/igmp_max_memberships && ip route add 224.0.0.0/4 dev eth0")
	groups := []string{"239.1.1.1:5000", "[ff02::77]:5000", "[ff05::77]:5000"}
	for cause, links := range map[error][]string{host.ErrNoRoute: nil, host.ErrNoLink: {"eth0"}} {
		r := newRig(t, backend.Config{Tiles: 2}, Options{Interfaces: links})
		r.steer("udp:"+groups[0], "udp:"+groups[1], "udp:"+groups[2])
		for range 3 {
			testutil.Sh(t, "ip link delete eth0")
			r.awaitEvent(backend.JoinFailed, cause)
			peer.Connect(1)
			testutil.Sh(t, "ip route add 224.0.0.0/4 dev eth0")
			r.hears(inPeer(t, peer, testutil.PeerIP4), groups[0])
			r.hears(inPeer(t, peer, testutil.PeerIP6), groups[1])
			r.hears(inPeer(t, peer, testutil.PeerIP6), groups[2])
		}
		testutil.Check(t, r.Close())
	}
}

func TestGroupsFollowTheirRoute(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	secondLink(t, peer)
	testutil.Sh(t, "ip route add 224.0.0.0/4 dev eth0 && ip route add multicast ff05::/16 dev eth0 table local")
	r := newRig(t, backend.Config{}, Options{})
	r.steer("udp:239.1.1.1:5000", "udp:[ff05::77]:5000")
	testutil.Sh(t, "ip route replace 224.0.0.0/4 dev eth1 && ip route replace multicast ff05::/16 dev eth1 table local")
	for _, group := range []string{"239.1.1.1", "ff05::77"} {
		awaitMembership(t, "eth1", group, true)
		awaitMembership(t, "eth0", group, false)
	}
	r.hears(inPeer(t, peer, "198.18.1.1"), "239.1.1.1:5000")

	testutil.Sh(t, "ip route delete 224.0.0.0/4")
	r.awaitEvent(backend.JoinFailed, host.ErrNoRoute)
	awaitMembership(t, "eth1", "239.1.1.1", true)
}

func TestGroupsAreJoinedOnEachInterfaceOrTheNamedOne(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	secondLink(t, testutil.NewPeer(t, 1))
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{"eth0", "eth1"}})
	r.steer("udp:239.1.1.1:5000", "udp:[ff02::77]:5000")
	groups := []string{"239.1.1.1", "ff02::77"}
	for _, group := range groups {
		awaitMembership(t, "eth0", group, true)
		awaitMembership(t, "eth1", group, true)
	}
	r.steer("udp:239.1.1.1:5000,if=eth1", "udp:[ff02::77]:5000,if=eth1")
	for _, group := range groups {
		awaitMembership(t, "eth0", group, false)
		awaitMembership(t, "eth1", group, true)
	}

	testutil.Sh(t, "ip link delete eth0")
	testutil.Eventually(t, "the link to go", func() bool { return r.links.Load().own[0] == 0 })
	r.steer("udp:239.1.1.2:5000") // a lost interface does not hold up the others
	if e := r.awaitEvent(backend.JoinFailed, host.ErrNoLink); e.Interface != "eth0" {
		t.Errorf("the event names %q", e.Interface)
	}
	awaitMembership(t, "eth1", "239.1.1.2", true)
}

func TestFailedJoinIsRetriedWithNoNotification(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.Sh(t, "ip link add eth0 type veth peer name eth1") // they stay down, and so are silent
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{"eth0"}})
	r.steer("udp:239.1.1.1:5000")
	testutil.Sh(t, "echo 0 > /proc/sys/net/ipv4/igmp_max_memberships")
	if err := r.try("udp:239.1.1.2:5000"); !errors.Is(err, unix.ENOBUFS) || len(r.endpoints) != 1 {
		t.Errorf("a new rule that cannot join: %v, and %d endpoints", err, len(r.endpoints))
	}
	testutil.Sh(t, "ip link delete eth0")
	r.awaitEvent(backend.JoinFailed, host.ErrNoLink)
	testutil.Sh(t, "ip link add eth0 type veth peer name eth1")
	r.awaitEvent(backend.JoinFailed, unix.ENOBUFS)
	testutil.Sh(t, "echo 20 > /proc/sys/net/ipv4/igmp_max_memberships")
	awaitMembership(t, "eth0", "239.1.1.1", true)
}

func TestLinkLocalAddressesFollowTheirLink(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	for _, links := range [][]string{nil, {"eth0"}} {
		r := newRig(t, backend.Config{Tiles: 2}, Options{Interfaces: links})
		for i := range 2 {
			testutil.Sh(t, "ip link delete eth0")
			peer.Connect(1)
			testutil.Sh(t, "ip address add fe80::77/64 dev eth0 nodad")
			peer.Sh("ip address add fe80::1/64 dev wire nodad")
			if i == 0 {
				r.steer("udp:[fe80::77]:9000")
			}
			conn := inPeer(t, peer, "::")
			r.hears(conn, "[fe80::77]:9000")
			testutil.Check(t, r.Sender(1).Send(addrPort("[fe80::77]:9000"), netip.AddrPortFrom(addr("fe80::1"), nameOf(conn).Port()), nil))
			r.Sender(1).Flush()
			if _, from := receive(t, conn); from.Port() != 9000 {
				t.Errorf("the answer came from %v", from)
			}
		}
		testutil.Check(t, r.Close())
	}
}

func TestMulticastLeavesByARecreatedInterface(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	secondLink(t, peer)
	testutil.Sh(t, "ip route add 224.0.0.0/4 dev eth1 && ip route add multicast ff05::/16 dev eth1 table local")
	r := newRig(t, backend.Config{}, Options{Interfaces: []string{"eth0", "eth1"}})
	r.steer("udp:9000")
	for range 2 {
		for _, group := range []netip.AddrPort{addrPort("239.1.1.1:5000"), addrPort("[ff05::77]:5001")} {
			var conn *net.UDPConn
			peer.Do(func() (err error) {
				conn, err = net.ListenMulticastUDP("udp", testutil.Must(net.InterfaceByName(testutil.PeerLink)), net.UDPAddrFromAddrPort(group))
				return err
			})
			testutil.Check(t, r.Sender(0).Send(addrPort("0.0.0.0:9000"), group, nil))
			r.Sender(0).Flush()
			if _, from := receive(t, conn); from.Port() != 9000 {
				t.Errorf("to %v from %v", group, from)
			}
			conn.Close()
		}
		testutil.Sh(t, "ip link delete eth0")
		peer.Connect(1)
		index := testutil.Must(net.InterfaceByName("eth0")).Index
		testutil.Eventually(t, "the new link", func() bool { return r.links.Load().own[0] == index })
	}
}

func TestAddressesBecomeBroadcastsAndBack(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	peer.Sh("ip address add 198.18.5.1/16 dev wire")
	from, to := inPeer(t, peer, "198.18.5.1"), addrPort("198.18.5.255:9000")
	r := newRig(t, backend.Config{Tiles: 3}, Options{})
	await := func(broadcast bool) {
		testutil.Eventually(t, "the device to notice", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.endpoints[binding{addr: to.Addr(), port: to.Port()}].broadcast == broadcast
		})
	}
	r.steer("udp:" + to.String())
	testutil.Sh(t, "ip address add 198.18.5.2/24 dev eth0")
	await(true)
	peer.Sh("ip neighbour replace 198.18.5.255 dev wire lladdr " + testutil.HostMAC)
	send(from, to, 1, nil)
	r.expect(1) // though each tile's socket gets it

	// Behind a wildcard, a broadcast's own socket admits nothing; an address's must.
	r.steer()
	r.steer("udp:9000")
	testutil.Check(t, r.Bind(parse("udp:"+to.String())))
	testutil.Sh(t, "ip address delete 198.18.5.2/24 dev eth0 && ip address add 198.18.5.255/16 dev eth0")
	await(false)
	send(from, to, 1, nil)
	r.expect(1)
}
