//go:build linux

package route

import (
	"bytes"
	"net"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
)

var anySource = netip.AddrPortFrom(netip.Addr{}, 9000)

func port7000(addr string) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(addr), 7000) }

// A rig sends as a tile does, to a kernel socket in the peer.
type rig struct {
	*testing.T
	peer             *testutil.Peer
	router           *Router
	cache            *Cache
	wire             int // a packet socket, in place of a send ring
	kernel, receiver *net.UDPConn
	sent             int
}

func newRig(t *testing.T) *rig {
	testutil.NoLeaks(t)
	r := &rig{T: t, peer: testutil.NewPeer(t, 1)}
	r.peer.Do(func() (err error) {
		r.receiver, err = net.ListenUDP("udp", &net.UDPAddr{Port: 7000})
		return err
	})
	raw, err := r.receiver.SyscallConn()
	r.must(err)
	// An IPv6 socket takes no IPv4 multicast by default.
	r.must(raw.Control(func(fd uintptr) { r.must(unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 1)) }))
	link, err := net.InterfaceByName(testutil.HostLink)
	r.must(err)
	r.kernel, err = net.ListenUDP("udp", &net.UDPAddr{Port: 9000})
	r.must(err)
	r.wire, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	r.must(err)
	r.must(unix.Bind(r.wire, &unix.SockaddrLinklayer{Ifindex: link.Index}))
	t.Cleanup(func() { r.receiver.Close(); r.kernel.Close(); unix.Close(r.wire) })
	r.open(testutil.HostLink, testutil.HostLink)
	return r
}

func (r *rig) open(physical, named string) {
	router, err := New(testutil.Monitor(r), physical, named, func(err error) { r.Error(err) })
	r.must(err)
	r.router, r.cache = router, router.NewCache()
	r.Cleanup(func() { r.must(router.Close()) })
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) sh(command string) string { r.Helper(); return testutil.Sh(r, command) }

func frameOf(t *header.Template, payload []byte) []byte {
	frame := make([]byte, t.Size()+len(payload))
	t.Write(frame, payload, sendring.NoOffload)
	return frame
}

// flows sends traffic until the peer receives a frame of ours, of the largest size.
func (r *rig) flows(addr string) {
	r.Helper()
	dst, got := port7000(addr), make([]byte, 2000)
	testutil.Eventually(r, "a frame to reach "+addr, func() bool {
		t, size := r.cache.Lookup(anySource, dst)
		if t == nil {
			_, _ = r.kernel.WriteToUDPAddrPort([]byte("by the kernel"), dst) // may have no route yet
			return false
		}
		r.sent++
		payload := make([]byte, size)
		copy(payload, strconv.Itoa(r.sent))
		_, _ = unix.Write(r.wire, frameOf(t, payload)) // the link may have changed
		r.must(r.receiver.SetReadDeadline(time.Now().Add(50 * time.Millisecond)))
		for {
			n, from, err := r.receiver.ReadFromUDPAddrPort(got)
			if err != nil || bytes.Equal(got[:n], payload) {
				return err == nil && from.Port() == anySource.Port()
			}
		}
	})
}

// sendsTo waits until a flow's frames go to a MAC; "" stands for the kernel's path.
func (r *rig) sendsTo(dst netip.AddrPort, mac string) {
	r.Helper()
	testutil.Eventually(r, dst.String()+" to go to "+mac, func() bool { return r.macFor(dst) == mac })
}

func (r *rig) macFor(dst netip.AddrPort) string {
	if t, _ := r.cache.Lookup(anySource, dst); t != nil {
		return net.HardwareAddr(frameOf(t, nil)[:6]).String()
	}
	return ""
}

func (r *rig) resolve(addr string) (header.Spec, int) {
	r.Helper()
	spec, size, err := r.router.Resolve(r.Context(), anySource, port7000(addr))
	r.must(err)
	return spec, size
}
