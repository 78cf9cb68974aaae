package outputs

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/testutil"
)

const onAFXDP = "--interface eth0 --backend afxdp "

// listenInPeer returns a socket that also tells each datagram's TTL and DSCP.
func (r *rig) listenInPeer(address string) (conn *net.UDPConn) {
	r.peer.Do(func() error {
		at := netip.MustParseAddrPort(address)
		if at.Addr().IsMulticast() {
			conn = testutil.Must(net.ListenMulticastUDP("udp", testutil.Must(net.InterfaceByName(testutil.PeerLink)), net.UDPAddrFromAddrPort(at)))
			r.Cleanup(func() { conn.Close() })
		} else {
			conn = r.listen(address)
		}
		if at.Addr().Is4() {
			r.setOption(conn, unix.SOL_IP, unix.IP_RECVTTL, 1)
			r.setOption(conn, unix.SOL_IP, unix.IP_RECVTOS, 1)
		} else {
			r.setOption(conn, unix.SOL_IPV6, unix.IPV6_RECVHOPLIMIT, 1)
			r.setOption(conn, unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1)
		}
		return nil
	})
	return conn
}

func (r *rig) setOption(conn *net.UDPConn, level, option, value int) {
	testutil.Check(r, testutil.Must(conn.SyscallConn()).Control(func(fd uintptr) {
		testutil.Check(r, unix.SetsockoptInt(int(fd), level, option, value))
	}))
}

// An arrival is how a datagram came.
type arrival struct {
	from      netip.AddrPort
	ttl, dscp byte
}

func (r *rig) nextArrival(conn *net.UDPConn) arrival {
	r.Helper()
	control := make([]byte, 128)
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	_, n, _, from, err := conn.ReadMsgUDPAddrPort(make([]byte, 2000), control)
	testutil.Check(r, err)
	messages := testutil.Must(unix.ParseSocketControlMessage(control[:n]))
	return arrival{from, messages[0].Data[0], messages[1].Data[0] >> 2}
}

// warmUp sends slowly, so that routes and neighbours become known. It returns how many.
func (r *rig) warmUp(from *net.UDPConn, to ...*net.UDPConn) int {
	const count = 20
	for _, payload := range testutil.Numbered(0, count, 20) {
		r.relay(from, [][]byte{payload}, to...)
		time.Sleep(5 * time.Millisecond)
	}
	return count
}

func (r *rig) mostlyByRing(name string, s output.Stats, packets int) {
	r.Helper()
	if s.Sent != uint64(packets) || s.ByKernel == nil || *s.ByKernel > s.Sent/2 {
		r.Errorf("%s: of %d, %+v, with %d by the kernel", name, packets, s, *s.ByKernel)
	}
}

func TestBypassSendsEveryCopyAsTheKernelWould(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	r.peer.Sh("echo 1 >/proc/sys/net/ipv4/conf/all/accept_local")
	for _, family := range []struct {
		host, peer, group string
		level, tos        int
	}{
		{host4, testutil.PeerIP4, "239.1.1.1", unix.SOL_IP, unix.IP_TOS},
		{host6, "[" + testutil.PeerIP6 + "]", "[ff05::77]", unix.SOL_IPV6, unix.IPV6_TCLASS},
	} {
		exporter := r.dial(family.host)
		r.setOption(exporter, family.level, family.tos, 46<<2)
		copies := []struct {
			to, options string
			ttl, dscp   byte
		}{
			{family.peer + ":2001", ",keep-source,dscp=keep", 64, 46}, // the one that leaves in place
			{family.peer + ":2002", "", 64, 0},
			{family.peer + ":2003", ",ttl=9,dscp=10,keep-source", 9, 10},
			{family.group + ":2004", ",interface=eth0,dscp=keep", 1, 46},
			{family.group + ":2005", ",interface=eth0,keep-source,ttl=3", 3, 0},
		}
		args := onAFXDP + "--flow udp:" + family.host
		var collectors []*net.UDPConn
		for _, c := range copies {
			args += fmt.Sprintf(" --output udp:%s,bypass%s", c.to, c.options)
			collectors = append(collectors, r.listenInPeer(c.to))
		}
		d := r.run(args + " --output json")
		arrivals := func() (all []arrival) {
			send(exporter, []byte("how"))
			for _, conn := range collectors {
				all = append(all, r.nextArrival(conn))
			}
			return all
		}
		byKernel := arrivals() // no route is known yet
		count := 2 + r.warmUp(exporter, collectors...)
		var payloads [][]byte
		for size := 8; size <= 1452; size++ {
			payloads = append(payloads, testutil.Numbered(size, 1, size)...)
		}
		r.relay(exporter, payloads, collectors...)
		for i, got := range arrivals() {
			c := copies[i]
			kept := got.from.String() == exporter.LocalAddr().String()
			if got != byKernel[i] || got.ttl != c.ttl || got.dscp != c.dscp || kept != strings.Contains(c.options, "keep-source") {
				t.Errorf("%s%s: %+v by the ring, and %+v by the kernel", c.to, c.options, got, byKernel[i])
			}
		}
		count += len(payloads)
		for name, s := range d.stop(count) {
			if name != "json" {
				r.mostlyByRing(name, s, count)
			}
		}
		r.same(payloadsOf(parseLines(d.Out.String()))[count-1-len(payloads):count-1], payloads)
	}
}

func TestWhatNoRingCarriesGoesByTheKernel(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	r.peer.Link("eth1", "other", netip.MustParsePrefix("198.18.1.2/24"), netip.MustParsePrefix("198.18.1.1/24"))
	collectors := []*net.UDPConn{r.listen("127.0.0.1:2055"), r.listenInPeer("198.18.1.1:2055"), r.listenInPeer("[fd00::1]:2055")}
	d := r.run(onAFXDP + "--flow udp:9000 --output udp:127.0.0.1:2055,bypass,name=local --output udp:198.18.1.1:2055,bypass,name=eth1" +
		" --output udp:[fd00::1]:2055,bypass,mtu=1280,name=large")
	const count = 300
	r.relay(r.dial(host4), testutil.Numbered(0, count, 1400), collectors...)
	for name, s := range d.stop(count) {
		if s.Sent != count || *s.ByKernel != count {
			t.Errorf("%s: %+v, with %d by the kernel", name, s, *s.ByKernel)
		}
	}
}

func TestBypassCountsTheDeadAndServesTheLiving(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	r.peer.Sh("echo 0 >/proc/sys/net/ipv4/icmp_ratemask")
	live, closing := r.listenInPeer("198.18.0.1:2055"), r.listenInPeer("198.18.0.1:2056")
	d := r.run(onAFXDP + "--flow udp:9000 --output udp:198.18.0.9:2055,bypass,keep-source,name=silent" +
		" --output udp:198.18.0.1:2056,bypass,name=closed --output udp:198.18.0.1:2055,bypass,name=live")
	exporter := r.dial(host4)
	early := r.warmUp(exporter, live, closing)
	closing.Close()
	const late = 2000
	r.relay(exporter, testutil.Numbered(0, late, 100), live)
	d.awaitLog("connection refused", 1)
	s := d.stop(early + late)
	r.mostlyByRing("live", s["live"], early+late)
	// A loaded machine may let the socket's queue of errors overflow.
	if c := s["closed"]; c.Drops["refused"] < late/2 || c.Drops["refused"] > late || *c.ByKernel > late/4 {
		t.Errorf("%+v, with %d by the kernel", c, *c.ByKernel)
	}
	if s["silent"].Drops["unreachable"] != uint64(early+late) {
		t.Errorf("%+v", s["silent"])
	}
}

func TestBypassStopsForALoopAndResumes(t *testing.T) {
	r := newRig(t)
	if r == nil {
		return
	}
	r.peer.Sh("ip address add 198.18.0.7/24 dev wire")
	collector, witness := r.listenInPeer("198.18.0.7:9000"), r.listenInPeer("198.18.0.1:2055")
	d := r.run(onAFXDP + "--flow udp:9000 --output udp:198.18.0.7:9000,bypass,name=mover --output udp:198.18.0.1:2055")
	exporter := r.dial(host4)
	count := r.warmUp(exporter, collector, witness)
	testutil.Sh(t, "ip address add 198.18.0.7/32 dev lo")
	d.awaitLog("sending is stopped", 1)
	r.relay(exporter, testutil.Numbered(0, 1, 100), witness)
	d.awaitLog("losing packets", 1)
	testutil.Sh(t, "ip address delete 198.18.0.7/32 dev lo")
	d.awaitLog("sending resumes", 1)
	count += r.warmUp(exporter, collector, witness)
	r.relay(exporter, testutil.Numbered(0, 500, 100), collector, witness)
	s := d.stop(count + 501)["mover"]
	r.mostlyByRing("mover", s, count+500)
	if s.Drops["loop"] != 1 {
		t.Errorf("%+v", s)
	}
}
