package socket

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// wire returns a function that puts frames on the peer's end of the link.
func wire(t *testing.T, peer *testutil.Peer) func(frame []byte) {
	var fd int
	peer.Do(func() error {
		fd = testutil.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0))
		return unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: testutil.Must(net.InterfaceByName(testutil.PeerLink)).Index})
	})
	t.Cleanup(func() { unix.Close(fd) })
	return func(frame []byte) { testutil.Must(unix.Write(fd, frame)) }
}

func TestAddressesAndFamilies(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	r := newRig(t, backend.Config{Tiles: 3}, Options{})
	r.steer("udp:9000", "udp:0.0.0.0:9001", "udp:[::]:9002", "udp:198.18.0.77:9003", "udp:[fd00::77]:9003")
	testutil.Sh(t, "ip address add 198.18.0.77/24 dev eth0 && ip address add fd00::77/64 dev eth0 nodad")
	from4, from6 := inPeer(t, peer, testutil.PeerIP4), inPeer(t, peer, testutil.PeerIP6)
	send(from6, addrPort("[fd00::2]:9001"), 1, nil)
	send(from4, addrPort("198.18.0.2:9002"), 1, nil)
	for _, c := range []struct {
		from *net.UDPConn
		to   string
		size int
		flow uint16
	}{
		{from4, "198.18.0.2:9000", 65507, 0}, {from6, "[fd00::2]:9000", 65527, 0}, {from4, "198.18.0.77:9001", 4000, 1},
		{from4, "198.18.0.77:9000", 65507, 0}, {from6, "[fd00::77]:9000", 65527, 0}, // the host had no such address at Bind
		{from6, "[fd00::77]:9002", 0, 2}, {from4, "198.18.0.77:9003", 1, 3}, {from6, "[fd00::77]:9003", 1, 4},
		{from4, "198.18.0.255:9000", 5, 0}, // once, though each tile's socket gets it
	} {
		send(c.from, addrPort(c.to), 1, pattern(c.size, 3))
		if a := r.expect(1)[0]; a.src != nameOf(c.from) || a.dst != addrPort(c.to) || a.flow != c.flow || !bytes.Equal(a.payload, pattern(c.size, 3)) {
			t.Errorf("to %s: %d bytes from %v to %v, flow %d", c.to, len(a.payload), a.src, a.dst, a.flow)
		}
	}
	for range 100 {
		send(bound(t, loopback4), addrPort("127.0.0.1:9000"), 1, nil)
	}
	tiles := map[int]bool{}
	for _, a := range r.expect(100) {
		tiles[a.tile] = true
	}
	if len(tiles) != 3 || r.drops != (drop.Counts{}) || r.kernelDrops() != 0 {
		t.Errorf("tiles %v, drops %v and %d", tiles, r.drops, r.kernelDrops())
	}
	before := len(r.ports)
	testutil.Must(r.BindFree(flow.Rule{}))
	if got := len(r.ports) - before; got != 2 {
		t.Errorf("a port was reserved in %d families", got)
	}
}

func TestWildcardBesideAnAddress(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	const wide, narrow = "udp:9000,src=127.0.0.8/32", "udp:127.0.0.1:9000,src=127.0.0.9/32"
	to := addrPort("127.0.0.1:9000")
	for _, rules := range [][]string{{wide, narrow}, {narrow, wide}} {
		r := newRig(t, backend.Config{Tiles: 2}, Options{})
		r.steer(rules...)
		for _, from := range []string{"127.0.0.7", "127.0.0.8", "127.0.0.9"} {
			send(bound(t, addr(from)), to, 1, nil)
		}
		for _, a := range r.expect(2) {
			if !strings.Contains(rules[a.flow], a.src.Addr().String()) {
				t.Errorf("%s took a packet from %v", rules[a.flow], a.src)
			}
		}
		r.steer(wide)
		send(bound(t, addr("127.0.0.8")), to, 1, nil)
		if r.expect(1); r.drops[drop.NoFlow] != 1 {
			t.Errorf("drops: %v", r.drops)
		}
		// Between Bind and Add, a new socket must not swallow the wildcard's packets.
		testutil.Check(t, r.Bind(parse("udp:127.0.0.3:9000")))
		send(bound(t, addr("127.0.0.8")), addrPort("127.0.0.3:9000"), 1, nil)
		r.expect(1)
		testutil.Check(t, r.Close())
	}
	sharing := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { testutil.Check(t, enable(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT)) })
	}}
	defer testutil.Must(sharing.ListenPacket(t.Context(), "udp6", "[::1]:9001")).Close()
	if err := newRig(t, backend.Config{Tiles: 2}, Options{}).try("udp:9001"); !errors.Is(err, host.ErrInUse) {
		t.Errorf("beside a socket with SO_REUSEPORT: %v", err)
	}
	r, other := newRig(t, backend.Config{Tiles: 2}, Options{}), newRig(t, backend.Config{Tiles: 2}, Options{})
	other.steer("udp:127.0.0.2:9000")
	r.steer(narrow)
	if err := r.try(narrow, wide); !errors.Is(err, host.ErrInUse) {
		t.Errorf("a wildcard over another's address: %v", err)
	}
}

func TestMulticast(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	if err := newRig(t, backend.Config{}, Options{}).try("udp:239.1.1.1:5000"); err == nil || !strings.Contains(err.Error(), "name an interface") {
		t.Errorf("with no route: %v", err)
	}
	testutil.Sh(t, "ip route add 224.0.0.0/4 dev eth0")
	from4, from6 := inPeer(t, peer, testutil.PeerIP4), inPeer(t, peer, testutil.PeerIP6)
	for _, links := range [][]string{nil, {testutil.HostLink}} {
		r := newRig(t, backend.Config{Tiles: 3}, Options{Interfaces: links})
		groups := []string{"239.1.1.1:5000", "239.1.1.2:5000", "[ff02::77]:5000", "[ff05::77]:5000"}
		r.steer("udp:"+groups[0], "udp:"+groups[1], "udp:"+groups[2], "udp:"+groups[3], "udp:5001")
		send(from4, addrPort("239.1.1.1:5001"), 1, nil)
		send(from6, addrPort("[ff05::77]:5001"), 1, nil)
		for i, group := range groups {
			send([]*net.UDPConn{from4, from6}[i/2], addrPort(group), 1, nil)
			if a := r.expect(1)[0]; int(a.flow) != i || a.dst != addrPort(group) {
				t.Errorf("to %s: flow %d, %v", group, a.flow, a.dst)
			}
		}
		testutil.Check(t, r.Close())
	}
}

func TestVLANIsThatOfTheArrivalInterface(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	put, r := wire(t, peer), newRig(t, backend.Config{}, Options{})
	r.steer("udp:198.18.0.2:9000,vlan=5", "udp:198.18.0.2:9000,vlan=6", "gre,vlan=6")
	// Not every kernel has VLAN devices, so the link is declared to be one.
	r.unfollow()
	link := testutil.Must(host.LinkByName(r.links.Load().all, testutil.HostLink))
	link.VLAN = 6
	r.links.Store(newLinkTable([]host.Link{link}, &r.opts))
	send(bound(t, addr(testutil.HostIP4)), addrPort("198.18.0.2:9000"), 1, nil)
	put(testframe.Spec{}.Build())
	put(testframe.Spec{Tunnel: testframe.GRE}.Build())
	// Linux says that a local packet arrived where its destination address is.
	flows := map[uint16]int{}
	for _, a := range r.expect(3) {
		flows[a.flow]++
	}
	if flows[1] != 2 || flows[2] != 1 {
		t.Errorf("packets by flow: %v", flows)
	}
}

func TestTunnels(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	put, r := wire(t, peer), newRig(t, backend.Config{Tiles: 3}, Options{})
	r.steer("gre/udp:9000", "erspan")
	for _, outer := range []string{testutil.HostIP4, testutil.HostIP6} {
		r.drops = drop.Counts{}
		good := testframe.Spec{Tunnel: testframe.GRE, OuterDst: addr(outer), Payload: pattern(40, 0)}
		other, mirrored := good, good
		other.Dst, mirrored.Tunnel = addrPort("198.18.0.2:9001"), testframe.ERSPAN3
		for _, spec := range []testframe.Spec{good, other} {
			corrupt, fragment := spec.Build(), spec.Build()
			corrupt[len(corrupt)-1]++
			fragment[len(fragment)-40-packet.UDPSize-packet.IPv4Size+6] |= 0x20
			put(corrupt)
			put(fragment)
			put(spec.Build())
		}
		put(mirrored.Build())
		for i, a := range r.expect(2) {
			if int(a.flow) != i || a.dst != addrPort("198.18.0.2:9000") || !bytes.Equal(a.payload, good.Payload) {
				t.Errorf("through %s: %+v", outer, a)
			}
		}
		if want := (drop.Counts{drop.BadUDPChecksum: 1, drop.Fragment: 1}); r.drops != want {
			t.Errorf("through %s: drops %v", outer, r.drops.Named())
		}

		// Sent from the peer in fragments, and reassembled here.
		big := testframe.Spec{Tunnel: testframe.GRE, Payload: pattern(4000, 1)}
		peer.Do(func() error {
			s := newRig(t, backend.Config{}, Options{}).Sender(0)
			defer s.Flush()
			return s.SendGRE(netip.Addr{}, addr(outer), big.Build()[packet.EthernetSize+packet.IPv4Size:])
		})
		if a := r.expect(1)[0]; !bytes.Equal(a.payload, big.Payload) || a.encap != packet.GRE {
			t.Errorf("through %s: %d bytes", outer, len(a.payload))
		}
	}
}

func TestKernelCountsLongCorruptDatagramsAsDrops(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	put, r := wire(t, testutil.NewPeer(t, 1)), newRig(t, backend.Config{}, Options{})
	r.steer("udp:9000")
	for _, size := range []int{68, 69} {
		frame := testframe.Spec{Payload: pattern(size, 0)}.Build()
		frame[len(frame)-1]++
		put(frame)
		put(testframe.Spec{}.Build())
		if r.expect(1); r.kernelDrops() != size-68 {
			t.Errorf("%d drops after a corrupt payload of %d bytes", r.kernelDrops(), size)
		}
	}
}

func TestPrivileges(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{}, Options{ReceiveBuffer: 1342177280})
	send(bound(t, loopback4), r.listen(loopback4), 1, nil)
	r.expect(1)
	if asked, granted := r.Buffer(); asked != 1342177280 || granted != maxBuffer || len(r.Info().Warnings) != 1 {
		t.Errorf("granted %d of %d: %v", granted, asked, r.Info())
	}

	testutil.Check(t, syscall.Seteuid(65534))
	defer func() { testutil.Check(t, syscall.Seteuid(0)) }()
	r = newRig(t, backend.Config{}, Options{ReceiveBuffer: maxBuffer})
	if _, granted := r.Buffer(); granted >= maxBuffer || !strings.Contains(r.Info().Warnings[0], "net.core.rmem_max") {
		t.Errorf("granted %d: %v", granted, r.Info())
	}
	for fix, err := range map[string]error{
		"CAP_NET_BIND_SERVICE": r.try("udp:514"),
		"CAP_NET_RAW":          r.try("gre"),
		"root or CAP_NET_RAW":  r.Sender(0).SendGRE(loopback4, loopback4, make([]byte, 4)),
	} {
		if err == nil || !strings.Contains(err.Error(), fix) {
			t.Errorf("%v does not name %s", err, fix)
		}
	}
	r = newRig(t, backend.Config{}, Options{Companion: true, ReceiveBuffer: 4096})
	r.steer("gre", "udp:9000")
	if w := r.Info().Warnings; len(w) != 1 || !strings.Contains(w[0], "CAP_NET_RAW") {
		t.Errorf("warnings: %q", w)
	}
}

func FuzzMeantForFlow(f *testing.F) {
	for _, dst := range []string{"198.18.0.2:9000", "[fd00::2]:9000"} {
		f.Add(testframe.Spec{Tunnel: testframe.GRE, Dst: addrPort(dst), Options: true}.Build())
	}
	some, none := tableOf(parse("gre/udp:9000")), tableOf(parse("udp:9000"))
	f.Fuzz(func(t *testing.T, frame []byte) {
		some.MeantForFlow(frame, drop.Fragment)
		if none.MeantForFlow(frame, drop.Fragment) {
			t.Error("a frame was named with no tunnel rule")
		}
	})
}
