//go:build linux

package route

import (
	"errors"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A fakeKernel has devices that the real one may lack. It routes 198.19.0.N and
// fd09::N to the link with index N, and the rest to link 1.
type fakeKernel struct {
	mu      sync.Mutex
	links   []host.Link
	failure error      // of every request
	extra   rtnl.Attrs // added to each route
	peerMAC [6]byte

	dials    atomic.Int32
	reported atomic.Pointer[error]
}

func (k *fakeKernel) Close() error { return nil }

func (k *fakeKernel) Execute(m netlink.Message) ([]netlink.Message, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.failure != nil {
		return nil, k.failure
	}
	switch m.Header.Type {
	case unix.RTM_GETROUTE:
		dst, index, src := rtnl.ParseAttrs(m.Data, unix.SizeofRtMsg).Addr(unix.RTA_DST), uint32(1), ip("198.18.0.2")
		if netip.MustParsePrefix("198.19.0.0/24").Contains(dst) || netip.MustParsePrefix("fd09::/64").Contains(dst) {
			index = uint32(dst.As16()[15])
		}
		if dst.Is6() {
			src = ip("fd00::2")
		}
		head, err := (&rtnetlink.RouteMessage{Type: unix.RTN_UNICAST}).MarshalBinary()
		head = append(head, rtnl.Attrs{unix.RTA_OIF: u32(index), unix.RTA_PREFSRC: src}.Encode()...)
		return []netlink.Message{{Data: append(head, k.extra.Encode()...)}}, err
	case unix.RTM_GETNEIGH:
		head, err := (&rtnetlink.NeighMessage{State: unix.NUD_REACHABLE}).MarshalBinary()
		return []netlink.Message{{Data: append(head, rtnl.Attrs{unix.NDA_LLADDR: k.peerMAC[:]}.Encode()...)}}, err
	}
	return nil, nil
}

func ip(text string) []byte { return netip.MustParseAddr(text).AsSlice() }

func u32(v uint32) []byte { return native.AppendUint32(nil, v) }

func (k *fakeKernel) Links() ([]host.Link, error) { return k.links, nil }

func (k *fakeKernel) Watch(host.Topic, func(host.Change)) (io.Closer, error) { return k, nil }

// add makes a link whose index, which is also the last byte of its MAC and its address, comes next.
func (k *fakeKernel) add(l host.Link) {
	l.Index = len(k.links) + 1
	l.MAC = [6]byte{2, 5: byte(l.Index)}
	l.Addrs = []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 18, 1, byte(l.Index)}), 32)}
	l.MTU, l.IPv6MTU = 1500, 1500
	l.Up, l.Carrier, l.Ethernet = true, true, true
	k.links = append(k.links, l)
}

func (k *fakeKernel) addVLAN(name string, parent int, tag header.Tag) {
	k.add(host.Link{Name: name, Kind: "vlan", Parent: parent, VLAN: tag.TCI, VLANProtocol: tag.TPID})
}

var outerTag, innerTag = header.Tag{TPID: packet.TypeQinQ, TCI: 100}, header.Tag{TPID: packet.TypeVLAN, TCI: 200}

func newFakeKernel() *fakeKernel {
	k := &fakeKernel{}
	k.add(host.Link{Name: "port", Master: 2})
	k.add(host.Link{Name: "bond", Kind: "bond"})
	k.addVLAN("outer", 2, outerTag)
	k.addVLAN("inner", 3, innerTag)
	k.addVLAN("third", 4, innerTag)
	k.addVLAN("foreign", 0, innerTag)
	k.add(host.Link{Name: "keyed", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("198.19.0.3"), greLocal: ip("0.0.0.0"), grePathMTU: {1}, greOutFlags: {0xa0, 0}, greOutKey: {0, 0, 0, 7}, greTTL: {9}, greTOS: {0x28}}})
	k.add(host.Link{Name: "six", Kind: "ip6gre", GRE: rtnl.Attrs{greRemote: ip("fd00::1"), greLocal: ip("fd00::3"), greEncapLimit: {4}}})
	k.add(host.Link{Name: "numbered", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("198.18.0.1"), grePathMTU: {1}, greOutFlags: {0x10, 0}}})
	k.add(host.Link{Name: "multipoint", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("0.0.0.0"), grePathMTU: {1}}})
	k.add(host.Link{Name: "nested", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("198.19.0.7"), grePathMTU: {1}}})
	k.add(host.Link{Name: "fou", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("198.18.0.1"), grePathMTU: {1}, greEncapType: {1, 1}}})
	k.add(host.Link{Name: "fragmenting", Kind: "gre", GRE: rtnl.Attrs{greRemote: ip("198.18.0.1")}})
	return k
}

func (k *fakeKernel) newRouter(t testing.TB) *Router {
	monitor := host.NewMonitor(k)
	t.Cleanup(func() { monitor.Close() })
	return newRouter(monitor, func() (host.Netlink, error) {
		k.dials.Add(1)
		return k, nil
	}, func(err error) { k.reported.Store(&err) })
}

func (k *fakeKernel) open(t testing.TB, physical string) *Router {
	r := k.newRouter(t)
	testutil.Check(t, r.start(physical, physical))
	t.Cleanup(func() { r.Close() })
	return r
}

func TestOwnAddresses(t *testing.T) {
	for named, want := range map[string][]byte{
		"port":  {1, 2, 3, 4, 7, 8, 9, 10, 11, 12, 13},
		"inner": {4, 1, 2, 3, 7, 8, 9, 10, 11, 12, 13},
	} {
		own := Own(newFakeKernel().links, "port", named)
		var got []byte
		for _, p := range own.Addrs {
			got = append(got, p.Addr().As4()[3])
		}
		if !slices.Equal(got, want) || own.MAC[5] != want[0] || own.MTU != 1500 {
			t.Errorf("%s has %+v", named, own)
		}
	}
}

func TestAFailedSocketIsReportedAndReplaced(t *testing.T) {
	k := newFakeKernel()
	r := &rig{T: t, router: k.open(t, "port")}
	r.cache = r.router.NewCache()
	r.sendsTo(port7000("198.18.0.1"), "00:00:00:00:00:00")
	k.mu.Lock()
	k.failure = os.NewSyscallError("recvmsg", unix.EIO)
	k.mu.Unlock()
	r.router.hostChanged(host.Change{Topics: host.Routes | host.Neighbours})
	testutil.Eventually(t, "the report", func() bool { return k.reported.Load() != nil })
	if err := *k.reported.Load(); !errors.Is(err, unix.EIO) || k.dials.Load() < 2 {
		t.Errorf("%v, after %d sockets", err, k.dials.Load())
	}
	r.sendsTo(port7000("198.18.0.1"), "")
	k.mu.Lock()
	k.failure = nil
	k.peerMAC = [6]byte{2, 5: 0xa}
	k.mu.Unlock()
	r.sendsTo(port7000("198.18.0.1"), macA)
}

func TestUnreadableSysctlsMeanThatPortsMatter(t *testing.T) {
	const policy = "ipv4/fib_multipath_hash_policy"
	for name, c := range map[string]struct {
		sysctls fstest.MapFS
		want    bool
	}{
		"hidden":       {fstest.MapFS{}, true},
		"unreadable":   {fstest.MapFS{policy: {Mode: fs.ModeDir}}, true},
		"by ports":     {fstest.MapFS{policy: {Data: []byte("1\n")}}, true},
		"by addresses": {fstest.MapFS{policy: {Data: []byte("0\n")}}, false},
		"no multipath": {fstest.MapFS{"ipv4/ip_forward": {}}, false},
	} {
		if got := multipathMayHashPorts(c.sysctls); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestDevices(t *testing.T) {
	addr := netip.MustParseAddr
	for _, c := range []struct {
		physical, dst string
		macEnd        byte
		tags          [2]header.Tag
		tunnel        header.Tunnel
		size          int
	}{
		{"port", "198.19.0.2", 2, [2]header.Tag{}, header.Tunnel{}, 1472},
		{"port", "198.19.0.3", 3, [2]header.Tag{outerTag}, header.Tunnel{}, 1472},
		{"port", "fd09::4", 4, [2]header.Tag{outerTag, innerTag}, header.Tunnel{}, 1452},
		{"outer", "198.19.0.3", 3, [2]header.Tag{}, header.Tunnel{}, 1472},
		{"outer", "198.19.0.4", 4, [2]header.Tag{innerTag}, header.Tunnel{}, 1472},
		{"port", "fd09::7", 3, [2]header.Tag{outerTag}, header.Tunnel{Local: addr("198.18.0.2"), Remote: addr("198.19.0.3"), Key: 7, HasKey: true, Checksum: true, TTL: 9, TOS: 0x28}, 1420},
		{"port", "198.19.0.8", 1, [2]header.Tag{}, header.Tunnel{Local: addr("fd00::3"), Remote: addr("fd00::1"), EncapLimit: 4, HasEncapLimit: true}, 1420},
	} {
		spec, size, err := newFakeKernel().open(t, c.physical).Resolve(t.Context(), anySource, port7000(c.dst))
		if err != nil || spec.SrcMAC[5] != c.macEnd || spec.VLANs != c.tags || spec.Tunnel != c.tunnel || size != c.size {
			t.Errorf("%s by %s: %+v, %d bytes, %v", c.dst, c.physical, spec, size, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	refuses := func(k *fakeKernel, physical, dst, why string) {
		t.Helper()
		if _, _, err := k.open(t, physical).Resolve(t.Context(), anySource, port7000(dst)); err == nil || !strings.Contains(err.Error(), why) {
			t.Errorf("%s: got %v, want %q", dst, err, why)
		}
	}
	for end, why := range map[string]string{
		"5": "more than two", "6": "leaves by foreign", "9": "numbers its packets", "10": "no single remote",
		"11": "leaves by keyed", "12": "in UDP", "13": "nopmtudisc", "99": "no interface",
	} {
		refuses(newFakeKernel(), "port", "198.19.0."+end, why)
	}
	refuses(newFakeKernel(), "outer", "198.19.0.2", "leaves by bond")
	k := newFakeKernel()
	k.extra = rtnl.Attrs{unix.RTA_ENCAP: u32(0)}
	refuses(k, "port", "198.18.0.1", "encapsulation")
}

func TestLostNotifications(t *testing.T) {
	k := newFakeKernel()
	r := &rig{T: t, router: k.open(t, "port")}
	r.cache = r.router.NewCache()
	r.sendsTo(port7000("198.18.0.1"), "00:00:00:00:00:00")
	k.mu.Lock()
	k.peerMAC = [6]byte{2, 5: 0xa}
	k.mu.Unlock()
	r.router.hostChanged(host.Change{Topics: host.Neighbours})
	r.sendsTo(port7000("198.18.0.1"), macA)
}

func TestIdleFlowsAreForgotten(t *testing.T) {
	r := &rig{T: t, router: newFakeKernel().open(t, "port")}
	r.cache = r.router.NewCache()
	r.sendsTo(port7000("198.18.0.1"), "00:00:00:00:00:00")
	r.router.ticks.Add(idleTicks + 1)
	r.router.wake()
	testutil.Eventually(t, "the neighbour to go", func() bool {
		r.router.mu.Lock()
		defer r.router.mu.Unlock()
		return len(r.router.neighbours) == 0
	})
}

// stillCache returns a cache that knows 198.18.0.1, with no worker running.
func stillCache(t testing.TB) *Cache {
	r := newFakeKernel().newRouter(t)
	c, err := loadConfig(r.conn, r.monitor.Links(), "port", "port")
	if err != nil {
		t.Fatal(err)
	}
	c.portsMatter = false
	r.config.Store(c)
	r.add(flowOf(anySource, port7000("198.18.0.1")).withoutPorts())
	return r.NewCache()
}

func TestLookupAllocatesNothing(t *testing.T) {
	c, known, unknown := stillCache(t), netip.MustParseAddr("198.18.0.1"), netip.MustParseAddr("fd00::5")
	if n := testing.AllocsPerRun(1, func() {
		for port := range uint16(5000) {
			dst := netip.AddrPortFrom(known, 1+port)
			c.Lookup(anySource, dst)
			hit, _ := c.Lookup(anySource, dst)
			if miss, _ := c.Lookup(anySource, netip.AddrPortFrom(unknown, port)); hit == nil || miss != nil {
				t.Fatalf("port %d: %v, %v", port, hit, miss)
			}
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestNudgeDivertsOneDatagram(t *testing.T) {
	r := &rig{T: t, cache: stillCache(t)}
	for _, n := range r.cache.router.neighbours {
		n.nudge.Store(true)
	}
	if first, second := r.macFor(port7000("198.18.0.1")), r.macFor(port7000("198.18.0.1")); first != "" || second == "" {
		t.Errorf("sent to %q, then to %q", first, second)
	}
}

func FuzzReplies(f *testing.F) {
	k := newFakeKernel()
	route, _ := rtnl.Get(k, unix.RTM_GETROUTE, &rtnetlink.RouteMessage{}, nil)
	for _, l := range k.links {
		f.Add(l.GRE.Encode(), route)
	}
	f.Fuzz(func(t *testing.T, greSettings, routeReply []byte) {
		l := &host.Link{MTU: 1500, Up: true, Carrier: true, GRE: rtnl.ParseAttrs(greSettings, 0)}
		_, _ = tunnelOf(l)
		c := &config{links: map[int]*host.Link{1: l}, physical: &host.Link{}}
		_, _ = c.tagsFor(l)
		if h, err := c.parseHop(routeReply, netip.Addr{}, netip.MustParseAddr("198.18.0.1")); err == nil && (!h.src.Is4() || h.mtu > l.MTU) {
			t.Fatalf("accepted %+v", h)
		}
	})
}

func BenchmarkLookup(b *testing.B) {
	for name, ports := range map[string]int{"repeat": 1, "16 flows": 16, "32768 flows": 32768} {
		b.Run(name, func(b *testing.B) {
			c, dst := stillCache(b), netip.MustParseAddr("198.18.0.1")
			for i := range b.N {
				c.Lookup(anySource, netip.AddrPortFrom(dst, uint16(1+i&(ports-1))))
			}
		})
	}
}
