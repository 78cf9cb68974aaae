package daemon_test

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/testutil"
)

// newCollectors returns a peer at 198.18.1.10, behind a second port: eth1, at 198.18.1.2.
func newCollectors(t *testing.T) *testutil.Peer {
	peer := testutil.NewNamespace(t)
	testutil.Sh(t, "ip link add eth1 type veth peer name wire netns "+peer.Path())
	testutil.Sh(t, "ip address add 198.18.1.2/24 dev eth1 && ip link set eth1 up")
	peer.Sh("ip address add 198.18.1.10/24 dev wire && ip link set wire up")
	testutil.Eventually(t, "eth1 to come up", func() bool { return strings.Contains(testutil.Sh(t, "ip link show eth1"), "state UP") })
	return peer
}

func TestFeedsOnOnePortAndCollectorsBehindAnother(t *testing.T) {
	for _, backend := range []string{"socket", "afxdp"} {
		t.Run(backend, func(t *testing.T) {
			if !testutil.Isolate(t) {
				return
			}
			exporters, collectors := testutil.NewPeer(t, 1), newCollectors(t)
			var collector net.PacketConn
			collectors.Do(func() (err error) {
				collector, err = net.ListenPacket("udp", "198.18.1.10:9995")
				return err
			})
			defer collector.Close()
			feed := flow("feed", "udp:2055,if=eth0", "udp:198.18.1.10:9995")
			r := start(t, "", feed, "--interface", "eth0", "--interface", "eth1", "--backend", backend, "--user", "nobody")
			expect(t, r.Log.String(), fmt.Sprintf(`\tready.*"%s on eth0", "%[1]s on eth1"`, backend))
			r.mustReload(feed + flow("probe", "udp:2055,if=eth1", "echo"))
			expect(t, r.reload(flow("feed", "udp:2055,if=eth2")), `reload failed.*add \\"eth2\\" to interfaces`)

			const feeds, probes = 50, 7
			exchange(t, dialFrom(t, exporters, testutil.HostIP4+":2055"), collector, feeds)
			prober := dialFrom(t, collectors, "198.18.1.2:2055")
			exchange(t, prober, prober.(net.PacketConn), probes)
			byRing := map[string]int{} // a port counts only what its rings take
			if backend != "socket" {
				byRing = map[string]int{"eth0": feeds, "eth1": probes}
			}
			awaitMetric(t, `port_rx_packets_total{interface="eth0"}`, byRing["eth0"])
			awaitMetric(t, `port_rx_packets_total{interface="eth1"}`, byRing["eth1"])
			_, lines := millrace(t, "", "top", "--count", "1", "--interval", "10ms")
			expect(t, lines, fmt.Sprintf(`state="%s on eth0, %[1]s on eth1 STALE-CONFIG"`, backend), `port="eth0"`, `port="eth1"`)

			s := r.summary()
			var got string
			for i, p := range s.Ports {
				got += fmt.Sprintln(p.Interface, p.Backend, p.Received, s.Flows[i].Name, s.Flows[i].Delivered)
			}
			if want := fmt.Sprintln("eth0", backend, byRing["eth0"], "feed", feeds) + fmt.Sprintln("eth1", backend, byRing["eth1"], "probe", probes); got != want {
				t.Errorf("the summary has\n%swant\n%s", got, want)
			}
			if backend != "socket" {
				expect(t, r.Log.String(), `port totals.*"eth1", "received": 7`)
			}
		})
	}
}

// exchange sends n datagrams, and requires each to arrive.
func exchange(t *testing.T, from net.Conn, to net.PacketConn, n int) {
	t.Helper()
	testutil.Check(t, to.SetReadDeadline(time.Now().Add(30*time.Second)))
	buffer := make([]byte, 100)
	for i := range n {
		want := fmt.Sprint("datagram ", i)
		testutil.Must(from.Write([]byte(want)))
		size, _, err := to.ReadFrom(buffer)
		if got := string(buffer[:size]); got != want {
			t.Fatalf("got %q and %v, want %q", got, err, want)
		}
	}
}
