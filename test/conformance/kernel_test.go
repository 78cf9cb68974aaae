package conformance

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

func listen(t *testing.T, local netip.AddrPort) *net.UDPConn {
	t.Helper()
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(local))
	testutil.Check(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

func expectRead(t *testing.T, c *net.UDPConn, want []byte) {
	t.Helper()
	testutil.Check(t, c.SetReadDeadline(time.Now().Add(30*time.Second)))
	b := make([]byte, 1<<16)
	if n, err := c.Read(b); err != nil || !bytes.Equal(b[:n], want) {
		t.Fatalf("%v read %d bytes, %v; want %d", c.LocalAddr(), n, err, len(want))
	}
}

func (d Datagram) delivery(rule string) delivery {
	return delivery{flow: rule, src: d.Local, dst: d.Remote, payload: string(d.Payload)}
}

func testKernelKeepsTheRest(t *testing.T, s *site) {
	r := s.startForAllKinds(t)
	other := listen(t, at(host4, 9999))
	for _, size := range []int{10, 4000} {
		d := Datagram{at(peer4, 1000), at(host4, 9999), bytes.Repeat([]byte("k"), size)}
		s.peer.send(t, d)
		expectRead(t, other, d.Payload)
	}
	s.peer.sh(t, "ping -c 1 -W 20 "+testutil.HostIP4)
	if stats := r.stop(); stats.Received != 0 {
		t.Errorf("the engine took %d packets", stats.Received)
	}
	ours := listen(t, at(host4, 9000))
	s.peer.send(t, Datagram{at(peer4, 1000), at(host4, 9000), []byte("back")})
	expectRead(t, ours, []byte("back"))
}

// testNoHoles has a kernel as the sender: over veth its checksums are
// unfinished, and it fragments what is large.
func testNoHoles(t *testing.T, s *site) {
	r := s.start(t, nil, "udp:9000")
	for _, ends := range [][2]netip.Addr{{peer4, host4}, {peer6, host6}} {
		for _, size := range []int{0, 1452, 1472, 1473, 4000, 9000, 65507} {
			d := Datagram{at(ends[0], 1000), at(ends[1], 9000), bytes.Repeat([]byte{byte(size)}, size)}
			s.peer.send(t, d)
			r.expect(d.delivery("udp:9000"))
		}
	}
	for _, addr := range []netip.Addr{host4, netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()} {
		local := Datagram{at(addr, 1001), at(addr, 9000), []byte("local")}
		_, err := listen(t, local.Local).WriteToUDPAddrPort(local.Payload, local.Remote)
		testutil.Check(t, err)
		r.expect(local.delivery("udp:9000"))
	}
	if _, err := net.ListenPacket("udp", ":9000"); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("binding the flow's port: %v", err)
	}
}

func testMulticast(t *testing.T, s *site) {
	groups := map[string]net.HardwareAddr{
		"239.1.1.1:9000": {1, 0, 0x5e, 1, 1, 1}, "239.129.1.1:9000": {1, 0, 0x5e, 1, 1, 1}, "[ff05::1:5]:9000": {0x33, 0x33, 0, 1, 0, 5},
	}
	r := s.start(t, nil, "udp:9001")
	var want []delivery
	for group := range groups {
		r.record("udp:" + group)
		if joined := testutil.Sh(t, "ip maddress show "+s.cfg.Interface); !strings.Contains(joined, addrPort(group).Addr().String()) {
			t.Errorf("%s was not joined:\n%s", group, joined)
		}
	}
	for group, mac := range groups {
		for _, port := range []uint16{9001, 9000} {
			k := spec{Dst: at(addrPort(group).Addr(), port), DstMAC: mac, Payload: []byte(group)}
			if s.wire.inject(t, k.Build()); port == 9000 {
				want = append(want, deliveryOf("udp:"+group, k))
			}
		}
	}
	r.expect(want...)
}

// testNewAddress uses a tagged frame, which the kernel's sockets would not bring.
func testNewAddress(t *testing.T, s *site) {
	r := s.start(t, nil)
	r.add("udp:9000", func(*tile.Batch) {})
	testutil.Sh(t, "ip address add 198.18.0.50/32 dev "+s.cfg.Interface)
	defer testutil.Sh(t, "ip address delete 198.18.0.50/32 dev "+s.cfg.Interface)
	r.awaitStats("a packet to the new address", func(stats engine.Stats) bool {
		s.wire.inject(t, spec{Dst: addrPort("198.18.0.50:9000"), VLANs: []uint16{7}}.Build())
		return stats.Delivered > 0
	})
}

func testSecondEngine(t *testing.T, s *site) {
	first := s.start(t, nil, "udp:9000", "gre/udp:9000")
	cfg := s.cfg
	cfg.Tiles, cfg.RingSize = 1, 64
	second, err := engine.Open(cfg)
	if s.cfg.Backend == engine.AFXDP { // an interface has one XDP program
		if err == nil || !strings.Contains(err.Error(), "XDP program") {
			t.Fatalf("a second engine: %v", err)
		}
		cfg.Backend = engine.Auto
		second, err = engine.Open(cfg)
	}
	testutil.Check(t, err)
	defer second.Close()
	add := func(rule string) error {
		_, err := second.AddFlow(engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return func(*tile.Batch) {} }})
		return err
	}
	refused := []string{"udp:9000", "udp:198.18.0.2:9000"}
	if s.cfg.Backend == engine.MLX5 {
		refused = append(refused, "udp:*", "gre/udp:9000", "gre")
	}
	for _, rule := range refused {
		if err := add(rule); !errors.Is(err, engine.ErrInUse) {
			t.Errorf("%s in a second engine: %v", rule, err)
		}
	}
	testutil.Check(t, add("udp:9001"))
	plain, gre := spec{}, spec{Tunnel: testframe.GRE}
	s.wire.inject(t, plain.Build(), gre.Build())
	first.expect(deliveryOf("udp:9000", plain), deliveryOf("gre/udp:9000", gre))
	first.stop()
	testutil.Check(t, add("udp:9000"))
}
