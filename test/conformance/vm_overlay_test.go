//go:build vm

package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

// testOverlayDevices has the guest kernel's own devices ask questions and accept
// our answers. They live in a namespace that has the peer's addresses. The test
// carries their frames to the real peer, which puts them on the card's cable.
func testOverlayDevices(t *testing.T, s *site) {
	const innerMAC = "02:00:00:00:00:09"
	testutil.Sh(t, "modprobe -a vxlan geneve veth")
	far := testutil.NewNamespace(t)
	far.Sh("sysctl -qw net.ipv6.conf.default.disable_ipv6=0 && ip link add wire address " + testutil.PeerMAC + " type veth peer name feed && " +
		"ethtool -K wire tx off && ip link set wire up && ip link set feed up && " +
		"ip address add 198.18.0.1/24 dev wire && ip address add fd00::1/64 dev wire nodad && " +
		"ip neighbour add 198.18.0.2 lladdr " + testutil.HostMAC + " dev wire && ip neighbour add fd00::2 lladdr " + testutil.HostMAC + " dev wire")
	devices := []struct{ rule, link string }{
		{"vxlan/udp:9000,key=1", "vxlan id 1 remote 198.18.0.2 dstport 4789"},
		{"vxlan,key=2,port=8472", "vxlan id 2 remote fd00::2 dstport 8472 udp6zerocsumtx udp6zerocsumrx"},
		{"geneve/udp:9000,key=3", "geneve id 3 remote 198.18.0.2 udpcsum"},
		{"geneve,key=4", "geneve id 4 remote fd00::2"},
		{"geneve/udp:9000,key=5,port=7000", "geneve id 5 remote 198.18.0.2 dstport 7000 innerprotoinherit"},
	}
	a := &Agent{wire: -1, sockets: map[netip.AddrPort]int{}}
	far.Do(func() error { return a.attach("feed") })
	var questions []Datagram
	for i, d := range devices {
		far.Sh(fmt.Sprintf("ip link add t%d type %s && ip address add 198.19.%[1]d.1/24 dev t%[1]d && ip link set t%[1]d up && "+
			"ip neighbour replace 198.19.%[1]d.2 lladdr %[3]s dev t%[1]d", i, d.link, innerMAC))
		questions = append(questions, Datagram{addrPort(fmt.Sprintf("198.19.%d.1:1000", i)), addrPort(fmt.Sprintf("198.19.%d.2:9000", i)), []byte(d.rule)})
	}
	for _, backend := range []engine.Backend{engine.MLX5, engine.AFXDP, engine.Socket} {
		r := s.start(t, func(c *engine.Config) { c.Backend, c.Tiles = backend, 1 })
		for _, d := range devices {
			r.add(d.rule, func(b *tile.Batch) {
				for _, p := range b.Packets() {
					if p.Dst().Port() == 9000 && string(p.Payload()) == d.rule {
						testutil.Check(t, b.Reply(&p, p.Payload()))
					}
				}
			})
		}
		for _, q := range questions {
			far.Do(func() error { return a.Send([]Datagram{q}, nil) })
			var got []Datagram
			testutil.Eventually(t, fmt.Sprintf("an answer to %s from %s", q.Payload, backend), func() bool {
				var asked [][]byte
				testutil.Check(t, a.Frames(true, &asked))
				s.wire.inject(t, asked...)
				testutil.Check(t, errors.Join(a.Inject(s.wire.sent(t), nil), a.Receive(q.Local, &got)))
				return len(got) > 0
			})
			if len(got) != 1 || got[0].Remote != q.Remote || !slices.Equal(got[0].Payload, q.Payload) {
				t.Errorf("%s on %s: the far socket got %+v", q.Payload, backend, got)
			}
		}
		if stats := r.stop(); backend != engine.Socket && stats.ReceivedByKernel == stats.Received {
			t.Errorf("%s left every tunnel to the kernel", backend)
		}
	}
}
