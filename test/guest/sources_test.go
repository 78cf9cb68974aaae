//go:build vm

package guest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

// The far end of the cable has a socket for each source. Asked by the guest's
// kernel, one sends numbered datagrams to the guest's data port, and then says
// how many sound ones the far end has had back.
const (
	featuresPort    = 9000
	firstSourcePort = 7000
	sourcePorts     = 8
	featuresMTU     = 9000
	injectPrefix    = "send this frame: "
)

type sourceRequest struct {
	First, Count uint32
	Size         uint32 // 0 for mixed sizes
}

var sourceNoise = func() []byte {
	b := make([]byte, 2*featuresMTU)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func numbered(n uint32, size int) []byte {
	if size == 0 { // mostly around the limits of an inline frame and of a stride
		limits := [...]int{20, 240, 240, 240, 240, 1469, 1469, featuresMTU - 31}
		size = 4 + int(n*2654435761>>8)%limits[n/4%8]
	}
	return append(binary.BigEndian.AppendUint32(nil, n), sourceNoise[n%4099:][:size-4]...)
}

func isNumbered(b []byte) bool {
	return len(b) >= 4 && bytes.Equal(b, numbered(binary.BigEndian.Uint32(b), len(b)))
}

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func output(t testing.TB, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v: %s", name, args, err, out)
	}
	return string(out)
}

func shared(name string) string { return filepath.Join(os.Getenv("VM_SHARE"), name) }

func awaitShared(name string) {
	for _, err := os.Stat(shared(name)); err != nil; _, err = os.Stat(shared(name)) {
		time.Sleep(50 * time.Millisecond) // until the run's own timeout
	}
}

func sourceAddr(source int) netip.AddrPort {
	return netip.AddrPortFrom(netip.MustParseAddr(testutil.PeerIP4), uint16(firstSourcePort+source))
}

var featuresAddr = netip.AddrPortFrom(netip.MustParseAddr(testutil.HostIP4), featuresPort)

func serveSources(t *testing.T) {
	output(t, "ip", "link", "set", "wire", "mtu", strconv.Itoa(featuresMTU))
	wire := testutil.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(wire)
	succeed(t, unix.Bind(wire, &unix.SockaddrLinklayer{Ifindex: testutil.Must(net.InterfaceByName("wire")).Index}))
	var sound atomic.Uint32
	var servers sync.WaitGroup
	defer servers.Wait()
	for source := range sourcePorts {
		c, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(sourceAddr(source)))
		succeed(t, err)
		defer c.Close()
		servers.Go(func() {
			for b := make([]byte, featuresMTU); ; {
				n, from, err := c.ReadFromUDPAddrPort(b)
				if err != nil {
					return
				}
				var r sourceRequest
				if frame, ok := bytes.CutPrefix(b[:n], []byte(injectPrefix)); ok && from != featuresAddr {
					_, _ = unix.Write(wire, frame) // the guest looks for it
					_, _ = c.WriteToUDPAddrPort(make([]byte, 4), from)
				} else if from == featuresAddr && isNumbered(b[:n]) {
					sound.Add(1)
				} else if _, err := binary.Decode(b[:n], binary.BigEndian, &r); err != nil || from == featuresAddr {
					t.Errorf("%v sent %x", from, b[:n])
				} else {
					for i := range r.Count {
						_, _ = c.WriteToUDPAddrPort(numbered(r.First+i, int(r.Size)), featuresAddr) // the guest counts them
					}
					_, _ = c.WriteToUDPAddrPort(binary.BigEndian.AppendUint32(nil, sound.Load()), from)
				}
			}
		})
	}
	succeed(t, os.WriteFile(shared("sources"), nil, 0o644))
	awaitShared("done")
}

// sources is the guest's side of that.
type sources struct {
	conn *net.UDPConn
	next uint32
}

// ask returns once the datagrams have reached the card, as the answer follows
// them on the cable.
func (s *sources) ask(t testing.TB, source, count, size int) (sound int) {
	t.Helper()
	request, _ := binary.Append(nil, binary.BigEndian, sourceRequest{s.next, uint32(count), uint32(size)})
	s.next += uint32(count)
	return s.exchange(t, source, request)
}

// inject has the far end send frames, and returns once they have reached the card.
func (s *sources) inject(t testing.TB, frames ...[]byte) {
	t.Helper()
	for _, frame := range frames {
		s.exchange(t, 0, append([]byte(injectPrefix), frame...))
	}
}

func (s *sources) exchange(t testing.TB, source int, request []byte) int {
	t.Helper()
	_, err := s.conn.WriteToUDPAddrPort(request, sourceAddr(source))
	succeed(t, err)
	succeed(t, s.conn.SetReadDeadline(time.Now().Add(30*time.Second)))
	var answer [4]byte
	_, err = s.conn.Read(answer[:])
	succeed(t, err)
	return int(binary.BigEndian.Uint32(answer[:]))
}

// withSources runs the calling test again at both ends of the cable, on each
// kernel. It returns nil except in the guest.
func withSources(t *testing.T, switches ...string) *sources {
	const role = "MILLRACE_FEATURES_ROLE"
	switch name := t.Name(); os.Getenv(role) {
	case "guest":
		t.Cleanup(func() { succeed(t, os.WriteFile(shared("done"), nil, 0o644)) })
		output(t, "ip", "link", "set", testutil.HostLink, "mtu", strconv.Itoa(featuresMTU))
		conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(testutil.HostIP4)})
		succeed(t, err)
		t.Cleanup(func() { conn.Close() })
		awaitShared("sources")
		return &sources{conn: conn}
	case "peer":
		serveSources(t)
	default:
		self, err := os.Executable()
		succeed(t, err)
		as := func(side string) string {
			return fmt.Sprintf("%s=%s '%s' -test.v -test.run '^%s$'", role, side, self, name)
		}
		for _, series := range testutil.Kernels {
			t.Run(series, func(t *testing.T) {
				out := testutil.RunGuest(t, append([]string{"--kernel", series}, switches...), as("guest"), as("peer"))
				if t.Log(out); !strings.Contains(out, "--- PASS: "+name+"/") {
					t.Error("the test did not run in the guest")
				}
			})
		}
	}
	return nil
}
