//go:build vm

package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"net/rpc"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

// TestVM runs the suite under real kernels. The lesser cards get the cases that
// depend on what they lack.
func TestVM(t *testing.T) {
	if os.Getenv("VM_SHARE") != "" {
		inGuest(t)
		return
	}
	self, err := os.Executable()
	testutil.Check(t, err)
	const some = "/suite/(Kinds|OverlayRules|Overload|Reply|Send|Command)$/(delivers|counts)"
	for _, kernel := range testutil.Kernels {
		for switches, only := range map[string]string{"": "", "--inline l2 --no-roce": some, "--no-gre --tx-delay 2ms": some} {
			t.Run(kernel+" "+switches, func(t *testing.T) {
				t.Parallel()
				guest := fmt.Sprintf("MILLRACE_BINARY='%s' '%s' -test.v -test.run '^TestVM$%s'", testutil.Millrace(t), self, only)
				out := testutil.RunGuest(t, append(strings.Fields(switches), "--kernel", kernel, "--timeout", "900"), guest, fmt.Sprintf("'%s' agent tcp", self))
				if t.Log(out); !strings.Contains(out, "--- PASS: TestVM/suite/Command/delivers") || strings.Contains(out, "--- SKIP") {
					t.Error("the suite did not run whole")
				}
			})
		}
	}
}

func inGuest(t *testing.T) {
	var client *rpc.Client
	testutil.Eventually(t, "the agent", func() bool {
		var err error
		client, err = rpc.Dial("tcp", agentAddress)
		return err == nil
	})
	defer client.Close()
	p := &peer{client}
	s := &site{cfg: engine.Config{Backend: engine.MLX5, Interface: "eth0", Tiles: 3}, wire: p, peer: p, mtu: 1500}
	testutil.Sh(t, "echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6 && echo 0 >/proc/sys/net/ipv6/conf/lo/disable_ipv6 && ip address add fd00::2/64 dev eth0 nodad")
	p.sh(t, "ip address add fd00::1/64 dev wire nodad")
	t.Run("VLAN", func(t *testing.T) { testVLANInterface(t, s) })
	t.Run("GREDevice", func(t *testing.T) { testGREDevice(t, s) })
	t.Run("OverlayDevices", func(t *testing.T) { testOverlayDevices(t, s) })
	t.Run("suite", s.runSuite)
	t.Run("Bond", func(t *testing.T) { testBond(t, s) })
}

func testVLANInterface(t *testing.T, s *site) {
	testutil.Sh(t, "modprobe 8021q && ip link add link eth0 name eth0.7 type vlan id 7 && ip address add 198.19.7.2/24 dev eth0.7 && ip link set eth0.7 up && "+
		"ip neighbour add 198.19.7.1 lladdr "+testutil.PeerMAC+" dev eth0.7 && ethtool -K eth0 rxvlan off")
	defer testutil.Sh(t, "ip link delete eth0.7 && ethtool -K eth0 rxvlan on")
	ours := spec{Src: addrPort("198.19.7.1:1000"), Dst: addrPort("198.19.7.2:9000"), VLANs: []uint16{7}, Payload: []byte("tagged")}
	other := ours
	other.VLANs = []uint16{8}
	for _, backend := range []engine.Backend{engine.MLX5, engine.AFXDP, engine.Socket} {
		r := s.start(t, func(c *engine.Config) { c.Backend, c.Interface, c.Tiles = backend, "eth0.7", 1 })
		f := r.record("udp:9000,vlan=7")
		s.wire.inject(t, other.Build(), ours.Build())
		r.expect(deliveryOf("udp:9000,vlan=7", ours))
		s.sendUntilDirect(t, r, f, ours)
		r.stop()
	}
}

// sendUntilDirect sends what would answer k, and requires each frame to be that.
func (s *site) sendUntilDirect(t *testing.T, r *rig, f *engine.Flow, k spec) (frame []byte) {
	t.Helper()
	s.wire.sent(t)
	for sent, direct := uint64(1), false; !direct; sent++ {
		before := r.Stats().SentByKernel
		_, err := f.Send(engine.Message{Addr: k.Src, Payload: k.Payload})
		testutil.Check(t, err)
		frame = s.awaitSent(t, 1)[0]
		if got, want := path(frame, false), path(k.Build(), true); got != want || sent > 200 {
			t.Fatalf("send %d on %s was %s, want %s and no kernel", sent, r.Info().Backend, got, want)
		}
		r.awaitStats("the send", func(s engine.Stats) bool { return s.Sent >= sent })
		direct = r.Stats().SentByKernel == before || r.Info().Backend == engine.Socket
	}
	s.judgeChecksums(t, [][]byte{frame})
	return frame
}

// testGREDevice makes the device after the engine has started. The peer's kernel
// has no GRE, so what the card sent is carried to a second GRE device in the guest.
func testGREDevice(t *testing.T, s *site) {
	r := s.start(t, nil)
	f := r.record("udp:9000")
	const tunnel = "ip link add %s type gre local %s remote %s key 7 && ip address add %s/24 dev %[1]s && ip link set %[1]s up"
	testutil.Sh(t, "modprobe -a ip_gre veth && "+fmt.Sprintf(tunnel, "tunnel", host4, peer4, "198.19.1.2"))
	defer testutil.Sh(t, "ip link delete tunnel")
	k := spec{Tunnel: testframe.GRE, Key: 7, Src: addrPort("198.19.1.1:1000"), Dst: addrPort("198.19.1.2:9000"), Payload: []byte("encapsulated")}
	frame := s.sendUntilDirect(t, r, f, k)

	far := testutil.NewNamespace(t)
	far.Sh("ip link add wire address " + testutil.PeerMAC + " type veth peer name feed && ip address add 198.18.0.1/24 dev wire && " +
		"ip link set wire up && ip link set feed up && " + fmt.Sprintf(tunnel, "tunnel", peer4, host4, "198.19.1.1"))
	a := &Agent{wire: -1, sockets: map[netip.AddrPort]int{}}
	var got []Datagram
	far.Do(func() error { return errors.Join(a.attach("feed"), a.Receive(k.Src, &got)) })
	testutil.Eventually(t, "the kernel's GRE device to accept our frame", func() bool {
		testutil.Check(t, errors.Join(a.Inject([][]byte{frame}, nil), a.Receive(k.Src, &got)))
		return len(got) > 0
	})
	if got[0].Remote != k.Dst || !slices.Equal(got[0].Payload, k.Payload) {
		t.Errorf("the far socket got %+v", got[0])
	}
}

// testBond comes last, as it leaves the interface enslaved.
func testBond(t *testing.T, s *site) {
	testutil.Sh(t, "modprobe bonding && ip link add bond type bond mode active-backup && ip address flush eth0 && ip link set eth0 down && "+
		"ip link set eth0 master bond && ip address add 198.18.0.2/24 dev bond && ip link set bond up")
	s.peer.sh(t, "ping -c 1 -w 20 "+testutil.HostIP4)
	r := s.start(t, func(c *engine.Config) { c.Backend, c.Interface = engine.Auto, "bond" })
	f, k := r.record("udp:9000"), spec{VLANs: []uint16{7}, Payload: []byte("bonded")}
	s.wire.inject(t, k.Build())
	if r.expect(deliveryOf("udp:9000", k)); r.Info().Backend != engine.MLX5 {
		t.Errorf("%+v", r.Info())
	}
	s.sendUntilDirect(t, r, f, spec{Payload: k.Payload}.Filled())
}
