//go:build linux

package route

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
)

const (
	macA, macB = "02:00:00:00:00:0a", "02:00:00:00:00:0b"
	gateways   = "ip neigh add 198.18.0.10 lladdr " + macA + " dev eth0 && ip neigh add 198.18.0.11 lladdr " + macB + " dev eth0"
	// hurry shortens the kernel's neighbour timers.
	hurry = `for d in /proc/sys/net/ipv[46]/neigh/eth0; do echo 200 >$d/base_reachable_time_ms && echo 50 >$d/retrans_time_ms && echo 0 >$d/delay_first_probe_time; done`
)

func isolated(t *testing.T) *rig {
	t.Parallel()
	if !testutil.Isolate(t) {
		return nil
	}
	return newRig(t)
}

func TestPeerAcceptsFrames(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	r.peer.Sh("for a in 198.19.1.1/32 198.19.2.1/32 fd01::1/128; do ip address add $a dev lo; done; ip address add fe80::1/64 dev wire nodad")
	r.sh(`ip route add 198.19.1.0/24 via 198.18.0.1 mtu 1300 hoplimit 7 && ip route add 198.19.2.0/24 via inet6 fd00::1 src 198.18.0.2 &&
		ip route add fd01::/64 via fd00::1 && ip route add 224.0.0.0/4 dev eth0 && ip address add fe80::2/64 dev eth0 nodad`)
	for _, c := range []struct {
		dst, mac  string
		ttl, size int
	}{
		{"198.18.0.1", testutil.PeerMAC, 64, 1472}, {"::ffff:198.18.0.1", testutil.PeerMAC, 64, 1472}, {"fd00::1", testutil.PeerMAC, 64, 1452},
		{"198.19.1.1", testutil.PeerMAC, 7, 1272}, {"198.19.2.1", testutil.PeerMAC, 64, 1472}, {"fd01::1", testutil.PeerMAC, 64, 1452},
		{"fe80::1", testutil.PeerMAC, 64, 1452}, {"fe80::1%eth0", testutil.PeerMAC, 64, 1452},
		{"198.18.0.255", "ff:ff:ff:ff:ff:ff", 64, 1472}, {"224.0.0.1", "01:00:5e:00:00:01", 1, 1472}, {"ff02::1", "33:33:00:00:00:01", 1, 1452},
	} {
		spec, size := r.resolve(c.dst)
		if net.HardwareAddr(spec.DstMAC[:]).String() != c.mac || int(spec.TTL) != c.ttl || size != c.size {
			t.Errorf("%s: %+v, %d bytes", c.dst, spec, size)
		}
		r.flows(c.dst)
	}

	r.sh("ip link set eth0 mtu 1400 && ip address add 198.18.7.2/24 dev eth0")
	testutil.Eventually(t, "the new MTU and address", func() bool {
		_, size := r.cache.Lookup(anySource, port7000("198.18.0.1"))
		own := Own(r.router.monitor.Links(), "eth0", "eth0")
		return size == 1372 && own.MTU == 1400 && slices.Contains(own.Addrs, netip.MustParsePrefix("198.18.7.2/24"))
	})
	from := netip.MustParseAddrPort("198.18.7.2:5")
	if spec, _, err := r.router.Resolve(t.Context(), from, port7000("198.18.0.1")); err != nil || spec.Src != from {
		t.Errorf("from %s: %+v, %v", from, spec, err)
	}
	r.must(r.router.Close())
	if _, _, err := r.router.Resolve(t.Context(), from, port7000("198.18.0.1")); !errors.Is(err, net.ErrClosed) || r.macFor(port7000("198.18.0.1")) != "" {
		t.Errorf("a closed router still answers: %v", err)
	}
}

func TestKernelTakesTheRest(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	r.sh(hurry + `; ip link add other type veth peer name other2 && ip address add 198.19.5.1/24 dev other && ip link set other up && ip link set other2 up &&
		ip route add blackhole 198.19.6.0/24 && ip route add prohibit fd06::/64 && ip route add 198.19.7.0/24 via 198.18.0.1 mtu lock 1300`)
	for dst, why := range map[string]string{
		"198.18.0.2": "address of this host", "::1": "address of this host", "198.19.5.2": "leaves by other", "198.19.6.1": "blackhole",
		"fd06::1": "no route", "198.19.99.1": "no route", "198.19.7.1": "locks its MTU", "0.0.0.0": "no destination",
		"198.18.0.77": "does not answer", "fd00::77": "does not answer", "fe80::1%nowhere": "no such interface",
	} {
		if _, _, err := r.router.Resolve(t.Context(), anySource, port7000(dst)); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%s: %v", dst, err)
		}
		key := flowOf(anySource, port7000(dst)).withoutPorts()
		testutil.Eventually(t, "an answer", func() bool { return r.macFor(port7000(dst)) != "" || r.router.table.setOf(&key).find(&key) != nil })
		r.router.epoch.Add(1)
		if mac := r.macFor(port7000(dst)); mac != "" {
			t.Errorf("%s goes to %s", dst, mac)
		}
	}
	r.flows("198.18.0.1") // dead neighbours cost a live one nothing

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, _, err := r.router.Resolve(ctx, anySource, port7000("198.18.0.78")); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
	if _, err := New(r.router.monitor, "eth0", "absent", nil); !errors.Is(err, host.ErrNoLink) {
		t.Errorf("no interface: %v", err)
	}
}

// recovers flushes the neighbours, then changes the peer's MAC unannounced.
func (r *rig) recovers() {
	for i, dst := range []string{testutil.PeerIP4, testutil.PeerIP6} {
		r.flows(dst)
		r.sh("ip neigh flush dev eth0")
		testutil.Eventually(r, "the entry to return", func() bool {
			r.flows(dst)
			return strings.Contains(r.sh("ip neigh show "+dst), "lladdr")
		})
		// With a fixed entry for the host, the peer asks nothing that would give it away.
		mac := fmt.Sprintf("02:00:00:00:01:0%d", i)
		r.peer.Sh(fmt.Sprintf("ip link set wire address %s && for a in %s %s; do ip neigh replace $a lladdr %s dev wire; done", mac, testutil.HostIP4, testutil.HostIP6, testutil.HostMAC))
		r.flows(dst)
		r.sendsTo(port7000(dst), mac)
	}
}

func TestNeighboursRecover(t *testing.T) {
	if r := isolated(t); r != nil {
		r.sh(hurry)
		r.recovers()
	}
}

func TestNeighboursRecoverUnprivileged(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	r.sh(hurry)
	// The commands that the test runs are root's, and so regain the capability.
	head := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	r.must(unix.Capget(&head, &caps[0]))
	caps[0].Effective &^= 1 << unix.CAP_NET_ADMIN
	if _, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&head)), uintptr(unsafe.Pointer(&caps)), 0); errno != 0 {
		t.Fatal(errno)
	}
	r.resolve(testutil.PeerIP4)
	r.resolve(testutil.PeerIP6)
	r.recovers()
}

func TestRoutesAndRulesAreFollowed(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	dst, otherPort := port7000("198.19.1.1"), netip.MustParseAddrPort("198.19.1.1:7001")
	r.sh(gateways)
	for _, step := range [][2]string{
		{"ip route add 198.19.0.0/16 via 198.18.0.10", macA},
		{"ip route add 198.19.1.0/24 via 198.18.0.11", macB},
		{"ip route replace blackhole 198.19.1.0/24", ""},
		{"ip route delete 198.19.1.0/24", macA},
		{"ip route add default via 198.18.0.11 table 9 && ip rule add ipproto udp dport 7000 table 9", macB},
	} {
		r.sh(step[0])
		r.sendsTo(dst, step[1])
	}
	r.sendsTo(otherPort, macA)
	if table := r.sh("ip neigh show nud permanent"); strings.Count(table, "PERMANENT") != 2 {
		t.Errorf("the fixed entries were changed:\n%s", table)
	}

	r.sh("ip rule delete table 9")
	r.flows(testutil.PeerIP4)
	r.sh("ip link delete eth0")
	r.sendsTo(port7000(testutil.PeerIP4), "")
	r.peer.Connect(1)
	r.sendsTo(port7000(testutil.PeerIP4), testutil.PeerMAC)
}

// TestLargeTable adds $MILLRACE_TEST_ROUTES routes, if that is set.
func TestLargeTable(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	count, err := strconv.Atoi(os.Getenv("MILLRACE_TEST_ROUTES"))
	if err != nil {
		count = 100_000
	}
	nth := func(i int) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte{0xfd, 1, byte(i >> 16), byte(i >> 8), byte(i), 15: 1}), 7000)
	}
	var batch strings.Builder
	for i := range count {
		fmt.Fprintf(&batch, "route add %s via fd00::b dev eth0\n", netip.PrefixFrom(nth(i).Addr(), 40).Masked())
	}
	steady := port7000("198.19.1.1")
	r.sh(gateways + " && ip neigh add fd00::b lladdr " + macB + " dev eth0 && ip route add 198.19.0.0/16 via 198.18.0.10")
	r.sendsTo(steady, macA)

	ip := exec.Command("ip", "-batch", "-")
	ip.Stdin = strings.NewReader(batch.String())
	done := make(chan error, 1)
	go func() { done <- ip.Run() }()
	lookups := 0
	for ; len(done) == 0 || lookups < 200_000; lookups++ {
		if template, _ := r.cache.Lookup(anySource, steady); template == nil {
			t.Fatal("steady traffic was sent to the kernel")
		}
		r.cache.Lookup(anySource, nth(lookups))
	}
	r.must(<-done)
	t.Logf("%d routes, during %d lookups of new destinations", count, lookups)
	r.sendsTo(nth(count-1), macB)
	r.sh("ip route replace 198.19.0.0/16 via 198.18.0.11")
	r.sendsTo(steady, macB)
}
