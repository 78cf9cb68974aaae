//go:build vm

package guest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	driver "github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/mlx5"
)

// The rules here take a second address, so that they leave the far end's answers.
var secondAddr = netip.MustParseAddr("198.18.0.3")

func steerBare(t *testing.T, text string) (*driver.Device, []flow.Rule) {
	d := openBare(t, mlx5.Options{})
	rules := []flow.Rule{testutil.Must(flow.Parse(text))}
	succeed(t, d.SetScope(&backend.Scope{MAC: [6]byte{2, 0, 0, 0, 0, 2}, Addrs: []netip.Addr{secondAddr}}))
	succeed(t, d.Add(rules))
	return d, rules
}

func queued(d *driver.Device) int {
	waiting, _ := d.Queues(0)[0].Fill()
	return waiting
}

// halves cuts an IPv4 packet into two fragments.
func halves(frame []byte) [][]byte {
	const headers, cut = packet.EthernetSize + packet.IPv4Size, 96
	piece := func(flagsAndOffset uint16, data []byte) []byte {
		out := slices.Concat(frame[:headers], data)
		ip := out[packet.EthernetSize:headers]
		binary.BigEndian.PutUint16(ip[2:], uint16(len(ip)+len(data)))
		binary.BigEndian.PutUint16(ip[6:], flagsAndOffset)
		binary.BigEndian.PutUint16(ip[10:], 0)
		binary.BigEndian.PutUint16(ip[10:], ^packet.Fold(packet.Sum(ip, 0)))
		return out
	}
	return [][]byte{piece(0x2000, frame[headers:][:cut]), piece(cut/8, frame[headers+cut:])}
}

func expectPayload(t *testing.T, conn net.PacketConn, payload []byte) {
	t.Helper()
	got := make([]byte, 2000)
	succeed(t, conn.SetReadDeadline(time.Now().Add(30*time.Second)))
	n, _, err := conn.ReadFrom(got)
	if err != nil || !bytes.HasSuffix(got[:n], payload) {
		t.Fatalf("the kernel's socket got %x, %v", got[:n], err)
	}
}

func TestVMFirstCard(t *testing.T) {
	s := withSources(t, "--devx")
	if s == nil {
		return
	}
	output(t, "ip", "address", "add", secondAddr.String()+"/24", "dev", testutil.HostLink)
	t.Run("fragments", func(t *testing.T) { leaveFragments(t, s) })
	t.Run("matched", func(t *testing.T) { countMatches(t, s) })
	t.Run("port", func(t *testing.T) { countOnThePort(t, s) })
	t.Run("own multicast", func(t *testing.T) { hearOwnMulticastOnce(t, s) })
	t.Run("huge pages", fallBackFromHugePages)
	t.Run("clock", findTheClockOffset)
}

func leaveFragments(t *testing.T, s *sources) {
	payload := numbered(1, 200)
	to := netip.AddrPortFrom(secondAddr, featuresPort)
	for _, c := range []struct {
		rule, network, address string
		spec                   testframe.Spec
	}{
		{"udp:*", "udp4", to.String(), testframe.Spec{Dst: to}},
		{"gre", "ip4:47", secondAddr.String(), testframe.Spec{Tunnel: testframe.GRE, OuterDst: secondAddr}},
		{"vxlan,key=0", "udp4", secondAddr.String() + ":4789", testframe.Spec{Tunnel: testframe.VXLAN, OuterDst: secondAddr}},
	} {
		t.Run(c.rule, func(t *testing.T) {
			conn := testutil.Must(net.ListenPacket(c.network, c.address))
			defer conn.Close()
			d, _ := steerBare(t, c.rule)
			c.spec.Payload = payload
			s.inject(t, halves(c.spec.Build())...)
			expectPayload(t, conn, payload)
			s.inject(t, c.spec.Build())
			if n := queued(d); n != 1 {
				t.Errorf("of two fragments and a whole packet, the rule took %d", n)
			}
		})
	}
}

func countMatches(t *testing.T, s *sources) {
	const offered = smallRing + 6
	d, rules := steerBare(t, "udp:9000-9002")
	for i := range uint16(offered) {
		s.inject(t, testframe.Spec{Dst: netip.AddrPortFrom(secondAddr, 9000+i%3)}.Build())
	}
	s.inject(t, testframe.Spec{Dst: netip.AddrPortFrom(secondAddr, 9003)}.Build())
	if matched, ok := d.Matched(rules); !ok || matched != offered || queued(d) != smallRing {
		t.Errorf("the card matched %d (%v) and queued %d", matched, ok, queued(d))
	}
}

func countOnThePort(t *testing.T, s *sources) {
	output(t, shared("card"), "pause", "sent", "100")
	d := openBare(t, mlx5.Options{})
	for _, request := range []string{"discard 5", "pause sent 2", "pause received 3"} {
		output(t, shared("card"), request)
	}
	s.ask(t, 0, 5, 18)
	if got, ok := d.PortCounts(); !ok || got != (backend.PortCounts{Discards: 5, PauseSent: 2, PauseReceived: 3}) {
		t.Errorf("got %+v, %v", got, ok)
	}
}

func hearOwnMulticastOnce(t *testing.T, s *sources) {
	group := netip.MustParseAddrPort("239.1.2.3:9000")
	looped := func() (n int) {
		_, status, _ := strings.Cut(output(t, shared("card"), "status"), "looped ")
		testutil.Must(fmt.Sscan(status, &n))
		return n
	}
	openBare(t, mlx5.Options{}) // a second program, which turns the port's loopback on
	d, _ := steerBare(t, "udp:"+group.String())
	listener := testutil.Must(net.ListenMulticastUDP("udp4", testutil.Must(net.InterfaceByName(testutil.HostLink)), net.UDPAddrFromAddrPort(group)))
	defer listener.Close()
	before := looped()
	for _, text := range []string{"first", "second"} {
		testutil.Must(s.conn.WriteToUDPAddrPort([]byte(text), group))
		expectPayload(t, listener, []byte(text))
		s.ask(t, 0, 0, 0) // by now a copy would have come
	}
	s.inject(t, testframe.Spec{Dst: group, DstMAC: net.HardwareAddr{1, 0, 0x5e, 1, 2, 3}}.Build())
	if n := queued(d); n != 1 || looped() < before+2 {
		t.Errorf("of two looped datagrams and one from the wire, the rule took %d; the port looped %d", n, looped()-before)
	}
}

func fallBackFromHugePages(t *testing.T) {
	write := func(name, text string) { succeed(t, os.WriteFile(name, []byte(text), 0)) }
	pagesGiven := func() mem.Pages {
		region := testutil.Must(mem.MapHugeNear(mem.System{}, 4<<20, 0))
		defer region.Close()
		succeed(t, region.Unbound)
		clear(region.Bytes)
		return region.Pages
	}
	write("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "8")
	if pages := pagesGiven(); pages != mem.HugePages {
		t.Errorf("with pages reserved, the region has %s ones", pages)
	}
	groups := t.TempDir()
	succeed(t, unix.Mount("none", groups, "cgroup2", 0, ""))
	defer func() { succeed(t, unix.Unmount(groups, 0)) }()
	write(groups+"/cgroup.subtree_control", "+hugetlb")
	succeed(t, os.Mkdir(groups+"/pod", 0o755))
	write(groups+"/pod/hugetlb.2MB.max", "0")
	write(groups+"/pod/cgroup.procs", "0")
	if pages := pagesGiven(); pages == mem.HugePages {
		t.Error("with no allowance, the region has huge pages")
	}
}

func findTheClockOffset(t *testing.T) {
	card := testutil.Must(testutil.Must(discover.Scan(sys.Linux{})).Find(testutil.HostLink))
	before := testutil.Must(driver.ClockOffset(sys.Linux{}, card))
	later := unix.NsecToTimeval(time.Now().Add(time.Hour).UnixNano())
	succeed(t, unix.Settimeofday(&later))
	after := testutil.Must(driver.ClockOffset(sys.Linux{}, card))
	if before.Abs() > time.Minute || (after+time.Hour).Abs() > time.Minute {
		t.Errorf("the card's clock was %v ahead, and %v once the host's had gained an hour", before, after)
	}
}
