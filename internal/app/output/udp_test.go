package output

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

var (
	from4 = testframe.Spec{Src: netip.MustParseAddrPort("198.19.0.7:4739")}
	from6 = testframe.Spec{Src: netip.MustParseAddrPort("[fd01::7]:4739"), Dst: netip.MustParseAddrPort("[fd00::2]:9000")}
)

func newPeer(t *testing.T) *testutil.Peer {
	peer := testutil.NewPeer(t, 1)
	peer.Sh("ip route add 198.19.0.0/16 via " + testutil.HostIP4)
	return peer
}

func listenIn(t *testing.T, peer *testutil.Peer, address string) (conn *net.UDPConn) {
	peer.Do(func() error {
		conn = listen(t, address)
		return nil
	})
	return conn
}

func TestDatagramsArriveWholeAndInOrder(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := newPeer(t)
	testutil.NoLeaks(t)
	rounds := [][][]byte{
		payloadsOfSizes(append(slices.Repeat([]int{100}, 70), 99, 100, 101, 0, 0, 1, 1, 0, 1472, 1472, 5)...),
		payloadsOfSizes(1473, 1473, 1473, 1473, 4000, 4000, 9000, 50, 50),
		payloadsOfSizes(65507),
	}
	for _, conn := range []*net.UDPConn{
		listen(t, "127.0.0.1:2055"), listen(t, "[::1]:2055"), listen(t, "198.18.0.2:2055"),
		listenIn(t, peer, "198.18.0.1:2055"), listenIn(t, peer, "[fd00::1]:2055"),
	} {
		for _, option := range []string{"", ",keep-source"} {
			t.Run(conn.LocalAddr().String()+option, func(t *testing.T) {
				base := from4
				if conn.LocalAddr().(*net.UDPAddr).IP.To4() == nil {
					base = from6
				}
				out, count := open(t, "udp:"+conn.LocalAddr().String()+option, Env{}), 0
				for _, payloads := range rounds {
					give(t, out, framesOf(base, payloads)...)
					if src := expect(t, conn, payloads...); (src == base.Src) != (option != "") {
						t.Errorf("they came from %v", src)
					}
					count += len(payloads)
				}
				if s := finish(t, out, count); s.Sent != uint64(count) {
					t.Errorf("%+v", s)
				}
			})
		}
	}
}

func TestWhatCannotBeForwardedIsCounted(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	listen(t, "127.0.0.1:1")
	for _, c := range []struct {
		text, reason string
		frames       [][]byte
	}{
		{"udp:localhost:1", "not_udp", [][]byte{notUDPFrame()}},
		{"udp:127.0.0.1:1", "too_large", framesOf(from6, payloadsOfSizes(65508))},
		{"udp:127.0.0.1:1,keep-source", "bad_source", framesOf(from6, payloadsOfSizes(1))},
		{"udp:[::1]:1,keep-source", "bad_source", framesOf(from4, payloadsOfSizes(1))},
		{"udp:127.0.0.1:2", "refused", bulk(3000, 100)},
		{"udp:[::1]:2", "refused", framesOf(from4, payloadsOfSizes(slices.Repeat([]int{10, 20, 30, 30}, 500)...))},
		{"udp:198.18.0.9:1", "unreachable", bulk(3000, 100)}, // there is no route
	} {
		out := open(t, c.text, Env{})
		give(t, out, c.frames...)
		if s := finish(t, out, len(c.frames)); s.Drops[c.reason] != uint64(len(c.frames)) {
			t.Errorf("%s: %+v; want all %d as %s", c.text, s, len(c.frames), c.reason)
		}
	}
	refuses(t, "udp:127.0.0.1:1,keep-source", Env{Lossless: true}, "leave out keep-source")
	refuses(t, "udp:127.0.0.1:1,interface=nothing", Env{}, "interface=nothing")
}

func TestARemoteRefusalIsCounted(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := newPeer(t)
	out := open(t, "udp:198.18.0.1:2055", Env{})
	give(t, out, bulk(20, 100)...)
	if s := settled(t, out); s.Drops["refused"] == 0 {
		t.Errorf("%+v", s)
	}
	conn, payloads := listenIn(t, peer, "198.18.0.1:2055"), payloadsOfSizes(5, 6, 7)
	give(t, out, framesOf(from4, payloads)...)
	expect(t, conn, payloads...)
	finish(t, out, 23)
}

func TestASilentNeighbourIsCountedUntilItAnswers(t *testing.T) {
	t.Parallel()
	if !testutil.Isolate(t) {
		return
	}
	peer := newPeer(t)
	outs := []Output{open(t, "udp:198.18.0.8:1", Env{}), open(t, "udp:198.18.0.9:1,keep-source", Env{}), open(t, "udp:[fd00::9]:1", Env{})}
	for _, out := range outs {
		give(t, out, bulk(1000, 100)...)
	}
	for _, out := range outs {
		if s := settled(t, out); s.Drops["unreachable"] != 1000 {
			t.Fatalf("%+v", s)
		}
	}
	peer.Sh("ip address add 198.18.0.8/24 dev wire && ip address add 198.18.0.9/24 dev wire && ip address add fd00::9/64 dev wire nodad")
	for i, address := range []string{"198.18.0.8:1", "198.18.0.9:1", "[fd00::9]:1"} {
		conn := listenIn(t, peer, address)
		testutil.Eventually(t, "sending to resume", func() bool {
			give(t, outs[i], framesOf(from4, payloadsOfSizes(100))...)
			time.Sleep(50 * time.Millisecond)
			return settled(t, outs[i]).Sent > 0
		})
		expect(t, conn, payloadsOfSizes(100)...)
	}
}

func TestASlowLinkLosesNothing(t *testing.T) {
	t.Parallel()
	if !testutil.Isolate(t) {
		return
	}
	testutil.NeedTool(t, "tc")
	peer := newPeer(t)
	listenIn(t, peer, "198.18.0.1:1")
	testutil.Sh(t, "tc qdisc add dev eth0 root tbf rate 40mbit burst 100kb limit 1mb")
	out := open(t, "udp:198.18.0.1:1", Env{})
	give(t, out, bulk(3000, 1000)...)
	if s := finish(t, out, 3000); s.Sent != 3000 {
		t.Errorf("%+v", s)
	}
}

func TestMulticastWithATTL(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := newPeer(t)
	for i, option := range []string{"", ",keep-source"} {
		var conn4, conn6 *net.UDPConn
		peer.Do(func() error {
			link := testutil.Must(net.InterfaceByName(testutil.PeerLink))
			conn4 = testutil.Must(net.ListenMulticastUDP("udp4", link, &net.UDPAddr{IP: net.ParseIP("239.1.1.1"), Port: 5000 + i}))
			conn6 = testutil.Must(net.ListenMulticastUDP("udp6", link, &net.UDPAddr{IP: net.ParseIP("ff02::77"), Port: 5000 + i}))
			return nil
		})
		defer conn4.Close()
		defer conn6.Close()
		read4, read6, b := ipv4.NewPacketConn(conn4), ipv6.NewPacketConn(conn6), make([]byte, 100)
		_, _ = read4.SetControlMessage(ipv4.FlagTTL, true), read6.SetControlMessage(ipv6.FlagHopLimit, true)
		_, _ = conn4.SetDeadline(time.Now().Add(30*time.Second)), conn6.SetDeadline(time.Now().Add(30*time.Second))
		give(t, open(t, fmt.Sprintf("udp:239.1.1.1:%d,ttl=7,interface=eth0%s", 5000+i, option), Env{}), framesOf(from4, payloadsOfSizes(9))...)
		give(t, open(t, fmt.Sprintf("udp:[ff02::77]:%d,ttl=7,interface=eth0%s", 5000+i, option), Env{}), framesOf(from6, payloadsOfSizes(9))...)
		if n, control, _, err := read4.ReadFrom(b); err != nil || n != 9 || control.TTL != 7 {
			t.Errorf("IPv4%s: %d bytes, %v, %v", option, n, control, err)
		}
		if n, control, _, err := read6.ReadFrom(b); err != nil || n != 9 || control.HopLimit != 7 {
			t.Errorf("IPv6%s: %d bytes, %v, %v", option, n, control, err)
		}
	}
}

func exporter(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 19, byte(i >> 8), byte(i)}) }

// The shares are fixed, as an upgrade must not move an exporter.
func TestAPoolKeepsEachExporterOnOneCollector(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	conns := []*net.UDPConn{listen(t, "127.0.0.1:1"), listen(t, "127.0.0.1:2"), listen(t, "127.0.0.1:3")}
	const owners = "201120222021202101200022"
	var frames [][]byte
	shares := make([][][]byte, len(conns))
	for i, payload := range payloadsOfSizes(slices.Repeat([]int{8}, 3*len(owners))...) {
		src, m := netip.AddrPortFrom(exporter(i%len(owners)), uint16(1+i)), owners[i%len(owners)]-'0'
		frames, shares[m] = append(frames, testframe.Spec{Src: src, Payload: payload}.Build()), append(shares[m], payload)
	}
	out := open(t, "udp:127.0.0.1:3+127.0.0.1:1+127.0.0.1:2", Env{})
	give(t, out, frames...)
	s := finish(t, out, len(frames))
	for m, conn := range conns {
		if expect(t, conn, shares[m]...); s.Parts[conn.LocalAddr().String()].Sent != uint64(len(shares[m])) {
			t.Errorf("member %d got %d: %+v", m, len(shares[m]), s)
		}
	}
}
