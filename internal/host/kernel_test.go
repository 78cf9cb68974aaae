package host_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"kernel.org/pub/linux/libs/security/libcap/psx"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestTheKernelIsFollowedWithoutPrivileges(t *testing.T) {
	testutil.NeedTool(t, "ethtool")
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 4)
	testutil.NoLeaks(t)
	dropCapabilities(t)
	m := testutil.Monitor(t)
	l := listen(t, m, host.Links|host.Routes|host.Neighbours)
	has := func(l host.Link, prefix string) bool { return slices.Contains(l.Addrs, netip.MustParsePrefix(prefix)) }
	for _, step := range []struct {
		command string
		done    func(host.Link) bool
	}{
		{"ethtool -L eth0 rx 1 tx 2", func(l host.Link) bool { return l.RXQueues == 1 && l.TXQueues == 2 }},
		{"ethtool -L eth0 rx 4", func(l host.Link) bool { return l.RXQueues == 4 }},
		{"ip link set eth0 mtu 1400", func(l host.Link) bool { return l.MTU == 1400 }},
		// The peer has the first address, so it never passes duplicate address detection.
		{"ip address add fd00::1/64 dev eth0 && ip address add 198.18.7.2/24 dev eth0", func(l host.Link) bool { return has(l, "198.18.7.2/24") && !has(l, "fd00::1/64") }},
	} {
		testutil.Sh(t, "echo 1 >/proc/sys/net/ipv6/conf/eth0/accept_dad && "+step.command)
		l.hears(step.command, host.Links, func(host.Change) bool { return step.done(testutil.Must(host.LinkByName(m.Links(), "eth0"))) })
	}

	routes := listen(t, m, host.Routes)
	testutil.Sh(t, "ip route add 198.19.0.0/16 via 198.18.0.1 && ip neigh add 198.18.0.9 lladdr 02:00:00:00:00:09 dev eth0")
	routes.hears("the route", host.Routes, nil)
	want := host.Neighbour{Link: testutil.Must(host.LinkByName(m.Links(), "eth0")).Index, Addr: netip.MustParseAddr("198.18.0.9")}
	l.hears("the neighbour", host.Neighbours, func(c host.Change) bool { return slices.Contains(c.Neighbours, want) })
}

func TestRefreshSeesAChangeAtOnce(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	m := testutil.Monitor(t)
	fd := testutil.Must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	defer unix.Close(fd)
	request := testutil.Must(unix.NewIfreq("lo"))
	for mtu := 2000; mtu < 2500; mtu++ {
		request.SetUint32(uint32(mtu))
		testutil.Check(t, unix.IoctlIfreq(fd, unix.SIOCSIFMTU, request))
		if got := testutil.Must(m.Refresh())[0].MTU; got != mtu {
			t.Fatalf("the MTU is %d, not %d", mtu, got)
		}
	}
	testutil.Eventually(t, "Refresh to stop reading", func() bool {
		return testing.AllocsPerRun(10, func() { testutil.Must(m.Refresh()) }) < 20
	})
}

func TestLinkToFollowsAMulticastRoute(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	m := testutil.Monitor(t)
	routes := listen(t, m, host.Routes)
	if _, err := host.LinkTo(netip.MustParseAddr("239.1.1.1")); !errors.Is(err, host.ErrNoRoute) {
		t.Errorf("with no route: %v", err)
	}
	testutil.Sh(t, "ip route add multicast 224.0.0.0/4 dev eth0")
	routes.hears("the route", host.Routes, nil)
	want := testutil.Must(host.LinkByName(m.Links(), "eth0")).Index
	for _, group := range []string{"239.1.1.1", "ff05::1"} {
		if got, err := host.LinkTo(netip.MustParseAddr(group)); got != want {
			t.Errorf("%s: link %d, %v; want %d", group, got, err, want)
		}
	}
}

// dropCapabilities leaves the test's commands alone: they are root's, and so regain them.
func dropCapabilities(t *testing.T) {
	head := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	testutil.Check(t, unix.Capget(&head, &caps[0]))
	before := caps
	set := func() {
		if _, _, errno := psx.Syscall3(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&head)), uintptr(unsafe.Pointer(&caps)), 0); errno != 0 {
			t.Fatal(errno)
		}
	}
	caps[0].Effective, caps[1].Effective = 0, 0
	set()
	t.Cleanup(func() {
		caps = before
		set()
	})
}

func TestTheMonitorOutlivesAShortageOfDescriptors(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	m := testutil.Monitor(t)
	l := listen(t, m, host.Failures)
	var limit unix.Rlimit
	testutil.Check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	routes := listen(t, m, host.Routes)
	l.hearsFailure(unix.EMFILE)
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	l.hearsFailure(nil)
	routes.hears("what the failure may have hidden", host.Routes, nil)
}

func BenchmarkRefresh(b *testing.B) {
	m := testutil.Monitor(b)
	for b.Loop() {
		testutil.Must(m.Refresh())
	}
}
