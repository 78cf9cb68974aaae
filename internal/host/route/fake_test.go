package route

import (
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// A fakeKernel has devices that the real one may lack. It routes 198.19.0.N and
// fd09::N to the link with index N, and the rest to link 1.
type fakeKernel struct {
	mu      sync.Mutex
	links   []netlink.Message
	extra   attrs // added to each route
	peerMAC [6]byte
}

func (k *fakeKernel) Close() error { return nil }

func (k *fakeKernel) Execute(m netlink.Message) ([]netlink.Message, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch m.Header.Type {
	case unix.RTM_GETLINK:
		return k.links, nil
	case unix.RTM_GETROUTE:
		dst, index, src := parseAttrs(m.Data, unix.SizeofRtMsg).addr(unix.RTA_DST), uint32(1), ip("198.18.0.2")
		if netip.MustParsePrefix("198.19.0.0/24").Contains(dst) || netip.MustParsePrefix("fd09::/64").Contains(dst) {
			index = uint32(dst.As16()[15])
		}
		if dst.Is6() {
			src = ip("fd00::2")
		}
		head, err := (&rtnetlink.RouteMessage{Type: unix.RTN_UNICAST}).MarshalBinary()
		head = append(head, attrs{unix.RTA_OIF: u32(index), unix.RTA_PREFSRC: src}.encode()...)
		return []netlink.Message{{Data: append(head, k.extra.encode()...)}}, err
	case unix.RTM_GETNEIGH:
		head, err := (&rtnetlink.NeighMessage{State: unix.NUD_REACHABLE}).MarshalBinary()
		return []netlink.Message{{Data: append(head, attrs{unix.NDA_LLADDR: k.peerMAC[:]}.encode()...)}}, err
	}
	return nil, nil
}

func ip(text string) []byte { return netip.MustParseAddr(text).AsSlice() }

func u32(v uint32) []byte { return native.AppendUint32(nil, v) }

// add makes a link whose index, which is also its MAC's last byte, comes next.
func (k *fakeKernel) add(name, kind string, a, data attrs) {
	index := len(k.links) + 1
	head, _ := (&rtnetlink.LinkMessage{Type: unix.ARPHRD_ETHER, Index: uint32(index), Flags: unix.IFF_UP | unix.IFF_LOWER_UP}).MarshalBinary()
	a[unix.IFLA_IFNAME], a[unix.IFLA_MTU], a[unix.IFLA_ADDRESS] = []byte(name), u32(1500), []byte{2, 0, 0, 0, 0, byte(index)}
	a[unix.IFLA_LINKINFO] = attrs{unix.IFLA_INFO_KIND: []byte(kind), unix.IFLA_INFO_DATA: data.encode()}.encode()
	k.links = append(k.links, netlink.Message{Data: append(head, a.encode()...)})
}

func (k *fakeKernel) addVLAN(name string, a attrs, tag header.Tag) {
	k.add(name, "vlan", a, attrs{unix.IFLA_VLAN_PROTOCOL: be.AppendUint16(nil, tag.TPID), unix.IFLA_VLAN_ID: native.AppendUint16(nil, tag.TCI)})
}

var outerTag, innerTag = header.Tag{TPID: packet.TypeQinQ, TCI: 100}, header.Tag{TPID: packet.TypeVLAN, TCI: 200}

func newFakeKernel() *fakeKernel {
	k := &fakeKernel{}
	k.add("port", "", attrs{unix.IFLA_MASTER: u32(2)}, nil)
	k.add("bond", "bond", attrs{}, nil)
	k.addVLAN("outer", attrs{unix.IFLA_LINK: u32(2)}, outerTag)
	k.addVLAN("inner", attrs{unix.IFLA_LINK: u32(3)}, innerTag)
	k.addVLAN("third", attrs{unix.IFLA_LINK: u32(4)}, innerTag)
	k.addVLAN("foreign", attrs{unix.IFLA_LINK: u32(1), unix.IFLA_LINK_NETNSID: u32(0)}, innerTag)
	k.add("keyed", "gre", attrs{}, attrs{greRemote: ip("198.19.0.3"), greLocal: ip("0.0.0.0"), grePathMTU: {1}, greOutFlags: {0xa0, 0}, greOutKey: {0, 0, 0, 7}, greTTL: {9}, greTOS: {0x28}})
	k.add("six", "ip6gre", attrs{}, attrs{greRemote: ip("fd00::1"), greLocal: ip("fd00::3"), greEncapLimit: {4}})
	k.add("numbered", "gre", attrs{}, attrs{greRemote: ip("198.18.0.1"), grePathMTU: {1}, greOutFlags: {0x10, 0}})
	k.add("multipoint", "gre", attrs{}, attrs{greRemote: ip("0.0.0.0"), grePathMTU: {1}})
	k.add("nested", "gre", attrs{}, attrs{greRemote: ip("198.19.0.7"), grePathMTU: {1}})
	k.add("fou", "gre", attrs{}, attrs{greRemote: ip("198.18.0.1"), grePathMTU: {1}, greEncapType: {1, 1}})
	k.add("fragmenting", "gre", attrs{}, attrs{greRemote: ip("198.18.0.1")})
	return k
}

func (k *fakeKernel) open(t testing.TB, physical string) *Router {
	r := newRouter(k)
	if err := r.start(physical, physical); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Close() })
	return r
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
	k.extra = attrs{unix.RTA_ENCAP: u32(0)}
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
	r.router.notified(nil)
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
	r := newRouter(newFakeKernel())
	c, err := loadConfig(r.conn, "port", "port")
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
	route, _ := get(k, unix.RTM_GETROUTE, &rtnetlink.RouteMessage{}, nil)
	for _, m := range k.links {
		f.Add(m.Data, route)
	}
	f.Fuzz(func(t *testing.T, linkReply, routeReply []byte) {
		l := parseLink(linkReply)
		_, _ = tunnelOf(l)
		c := &config{links: map[uint32]*link{1: l}, physical: &link{}}
		_, _ = c.tagsFor(l)
		if h, err := c.parseHop(routeReply, netip.Addr{}, netip.MustParseAddr("198.18.0.1")); err == nil && (!h.src.Is4() || h.mtu > l.mtu) {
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
