//go:build vm

package parity

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// onEachKernel runs the calling test again in a guest of each series, and
// returns true there. Outside, the test must return at once.
func onEachKernel(t *testing.T) bool {
	if os.Getenv("VM_SHARE") != "" {
		return true
	}
	self, err := os.Executable()
	testutil.Check(t, err)
	name := t.Name()
	for _, series := range testutil.Kernels {
		t.Run(series, func(t *testing.T) {
			output := testutil.RunGuest(t, []string{"--kernel", series}, fmt.Sprintf("'%s' -test.v -test.run '^%s$'", self, name), "")
			if !strings.Contains(output, "--- PASS: "+name+" ") {
				t.Error("the test did not run in the guest")
			}
			t.Log(output)
		})
	}
	return false
}

var hostScope = backend.Scope{MAC: [6]byte{2, 0, 0, 0, 0, 2}, Addrs: []netip.Addr{netip.MustParseAddr(testutil.HostIP4)}}

// A port is the driver with two tiles, which the test's goroutine plays.
type port struct {
	*mlx5.Device
	t        *testing.T
	table    atomic.Pointer[classify.Table]
	events   testutil.Buffer
	received int
}

func openPort(t *testing.T, k sys.Kernel, rule string) *port {
	t.Helper()
	p := &port{t: t}
	r, err := flow.Parse(rule)
	testutil.Check(t, err)
	p.table.Store(classify.New([]classify.Entry{{Rule: r}}))
	// The key is zero, so every frame goes to tile 0.
	p.Device, err = mlx5.Open(k, backend.Config{
		Interface: testutil.HostLink, Tiles: 2, RingSize: 64, SendSize: 64,
		Report: func(e backend.Event) { fmt.Fprintf(&p.events, "%s %d: %v\n", e.Kind, e.Tile, e.Err) },
	}, mlx5.Options{})
	testutil.Check(t, err)
	t.Cleanup(func() {
		if err := p.Close(); err != nil {
			t.Logf("closing: %v", err) // a removed device refuses some commands
		}
		t.Logf("events:\n%s", &p.events)
	})
	testutil.Check(t, p.SetScope(&hostScope))
	testutil.Check(t, p.Add([]flow.Rule{r}))
	return p
}

// send has a tile send a frame to UDP port 9000 of the port's own addresses.
func (p *port) send(tile int) {
	ring := p.SendRing(tile)
	ring.Post(copy(ring.Next(), testframe.Spec{Payload: []byte("to ourselves")}.Build()), sendring.NoOffload)
	ring.Flush()
	testutil.Eventually(p.t, "the send to complete", func() bool {
		ring.Reap()
		return ring.Done == ring.Posted
	})
}

func (p *port) poll() (received int) {
	for tile := range 2 {
		burst, q := backend.Burst{Rules: &p.table, Drops: new(drop.Counts)}, p.Queues(tile)[0]
		if q.Poll(&burst) > 0 {
			p.received += burst.N
			q.Recycle()
		}
	}
	return p.received
}

func (p *port) await(event string) {
	p.t.Helper()
	testutil.Eventually(p.t, event, func() bool {
		p.poll()
		return strings.Contains(p.events.String(), event)
	})
}

func ask(t *testing.T, request string) string { return testutil.Sh(t, "$VM_SHARE/card "+request) }

// selfLoopback sets MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC on each RSS queue pair.
type selfLoopback struct{ sys.Linux }

func (k selfLoopback) Ioctl(fd int, number uint, arg []byte) error {
	if r := capture(arg); r.name() == "CREATE_QP" && len(r.part(driverIn)) == rssRequestSize {
		live(arg, driverIn)[rssRequestSize-4] |= 0x40
	}
	return k.Linux.Ioctl(fd, number, arg)
}

// compressing also asks for compressed completions with hashes.
type compressing struct{ selfLoopback }

func (k compressing) Ioctl(fd int, number uint, arg []byte) error {
	if capture(arg).name() == "CREATE_CQ" {
		copy(live(arg, driverIn)[20:], []byte{1, 1})
	}
	return k.selfLoopback.Ioctl(fd, number, arg)
}

func TestCard(t *testing.T) {
	if !onEachKernel(t) {
		return
	}
	t.Run("loopback", testLoopback)
	t.Run("errors", testErrors)
	t.Run("compression", testCompression)
	t.Run("unbinding", testUnbinding)
}

func testLoopback(t *testing.T) {
	t.Run("a lone context's frames go to the wire", func(t *testing.T) {
		p := openPort(t, sys.Linux{}, "udp:9000")
		if p.send(0); p.poll() != 0 || !strings.Contains(ask(t, "status"), "looped 0\n") {
			t.Error("the frame came back")
		}
	})
	t.Run("a second context's come back, but not its own", func(t *testing.T) {
		p, other := openPort(t, sys.Linux{}, "udp:9000"), openPort(t, sys.Linux{}, "udp:9001")
		other.send(0)
		testutil.Eventually(t, "the frame", func() bool { return p.poll() == 1 })
		if p.send(0); !strings.Contains(ask(t, "status"), "looped 2\n") || p.poll() != 1 {
			t.Error("the context's own frame was not looped and then blocked")
		}
	})
	t.Run("the flag lets a context hear itself", func(t *testing.T) {
		p := openPort(t, selfLoopback{}, "udp:9000")
		p.send(0)
		testutil.Eventually(t, "the frame", func() bool { return p.poll() == 1 })
	})
}

func testErrors(t *testing.T) {
	for _, c := range []struct {
		request, event string
		sends          bool
	}{
		{"fail rq 1", "queue_failed 1: the card stopped the receive queue", false},
		{"fail sq 1", "queue_failed 1: the card stopped the send queue", false},
		{"overrun rq 1", "queue_failed 1: the receive completion queue overran", false},
		{"overrun sq 1", "queue_failed 1: the send completion queue overran", false},
		{"spoil rq 0", "queue_failed 0: ", true},
		{"spoil sq 1", "queue_failed 1: ", true},
	} {
		t.Run(c.request, func(t *testing.T) {
			p := openPort(t, selfLoopback{}, "udp:9000")
			if ask(t, c.request); c.sends {
				p.send(1)
			}
			p.await(c.event)
			_, queue, _ := strings.Cut(c.request, " ")
			if status := ask(t, "status"); !strings.Contains(status, queue+" error\n") || strings.Count(status, " ready\n") != 3 {
				t.Errorf("not just that queue has failed:\n%s", status)
			}
		})
	}
	if out := ask(t, "fail rq 0 2>&1 || echo refused"); !strings.Contains(out, "there is no rq 0") || !strings.Contains(out, "refused") {
		t.Errorf("with only the kernel's queues, the card answered %q", out)
	}
}

func testCompression(t *testing.T) {
	p := openPort(t, compressing{}, "udp:9000")
	ask(t, "compress 1h")
	for range 3 {
		p.send(0)
	}
	if p.poll() != 0 {
		t.Error("a completion did not wait")
	}
	if ask(t, "compress 500us"); !strings.Contains(ask(t, "status"), "compressed 3\n") {
		t.Error("three completions did not make one block")
	}
}

func testUnbinding(t *testing.T) {
	for _, c := range []struct{ driver, device, after string }{
		{"auxiliary/drivers/mlx5_ib.rdma", "mlx5_core.rdma.0", "true"},
		{"pci/drivers/mlx5_core", "0000:00:04.0", "ip address add 198.18.0.2/24 dev eth0 && ip link set eth0 up"},
	} {
		t.Run(c.device, func(t *testing.T) {
			p := openPort(t, selfLoopback{}, "udp:9000")
			testutil.Sh(t, fmt.Sprintf("echo %s >/sys/bus/%s/unbind", c.device, c.driver))
			p.await("device_lost")
			if _, err := os.Stat("/sys/class/net/eth0"); (err == nil) != (c.after == "true") {
				t.Errorf("looking for eth0: %v", err)
			}
			testutil.Sh(t, fmt.Sprintf("echo %s >/sys/bus/%s/bind && %s", c.device, c.driver, c.after))
			again := openPort(t, selfLoopback{}, "udp:9000")
			again.send(0)
			testutil.Eventually(t, "a frame", func() bool { return again.poll() == 1 })
		})
	}
}
