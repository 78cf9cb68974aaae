package afxdp

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

const ringSize, sendSize, spares = 128, 128, 8

// A rig plays the engine for one device, and the wire for its peer.
type rig struct {
	*Device
	t      *testing.T
	peer   *testutil.Peer
	wire   int // an AF_PACKET socket in the peer
	scope  *backend.Scope
	host   *host.Monitor
	rules  []flow.Rule
	events chan backend.Event

	table     atomic.Pointer[classify.Table]
	burst     backend.Burst
	drops     drop.Counts
	received  int
	delivered []string
}

func newRig(t *testing.T, queues int) *rig {
	testutil.NoLeaks(t)
	r := &rig{t: t, peer: testutil.NewPeer(t, queues), events: make(chan backend.Event, 16)}
	r.host = testutil.Monitor(t)
	r.scope = &backend.Scope{MAC: [6]byte{2, 0, 0, 0, 0, 2}, Addrs: []netip.Addr{netip.MustParseAddr(testutil.HostIP4), netip.MustParseAddr(testutil.HostIP6)}}
	r.peer.Do(func() error {
		link, err := net.InterfaceByName(testutil.PeerLink)
		if err != nil {
			return err
		}
		if r.wire, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		return unix.Bind(r.wire, &unix.SockaddrLinklayer{Ifindex: link.Index})
	})
	t.Cleanup(func() { unix.Close(r.wire) })
	return r
}

func (r *rig) config(tiles int) backend.Config {
	return backend.Config{
		Host: r.host, Interface: testutil.HostLink, Tiles: tiles, RingSize: ringSize, SendSize: sendSize, Spares: spares,
		Report: func(e backend.Event) { r.events <- e },
	}
}

func (r *rig) open(cfg backend.Config, opts Options, rules ...string) {
	r.t.Helper()
	d, err := Open(cfg, opts)
	testutil.Check(r.t, err)
	r.t.Cleanup(func() { testutil.Check(r.t, d.Close()) })
	r.Device, r.drops, r.received, r.delivered = d, drop.Counts{}, 0, nil
	r.rules = nil
	r.steer(parse(r.t, rules...))
}

func parse(t *testing.T, texts ...string) (rules []flow.Rule) {
	for _, text := range texts {
		rule, err := flow.Parse(text)
		testutil.Check(t, err)
		rules = append(rules, rule)
	}
	return rules
}

func (r *rig) steer(rules []flow.Rule) {
	r.t.Helper()
	var entries []classify.Entry
	for i, rule := range rules {
		entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
	}
	r.table.Store(classify.New(entries))
	testutil.Check(r.t, r.replace(rules))
}

func (r *rig) replace(rules []flow.Rule) error {
	if err := r.SetScope(r.scope); err != nil {
		return err
	}
	if err := r.Add(rules); err != nil {
		return err
	}
	old := r.rules
	r.rules = slices.Clone(rules)
	return r.Remove(old)
}

// inject sends a frame. It tries again while the veth's own ring is full.
func (r *rig) inject(frame []byte) {
	r.t.Helper()
	testutil.Eventually(r.t, "room on the wire", func() bool {
		_, err := unix.Write(r.wire, frame)
		if err != unix.ENOBUFS {
			testutil.Check(r.t, err)
		}
		return err == nil
	})
}

func (r *rig) poll(q backend.Queue) int {
	r.burst = backend.Burst{Rules: &r.table, Drops: &r.drops}
	return q.Poll(&r.burst)
}

// drain empties every queue, and shows each delivered packet to visit, if given.
func (r *rig) drain(visit func(backend.Queue, *packet.Desc)) {
	for tile := range r.cfg.Tiles {
		for _, q := range r.Queues(tile) {
			for n := r.poll(q); n > 0; n = r.poll(q) {
				r.received += n
				for i := range r.burst.N {
					d := &r.burst.Descs[i]
					if r.delivered = append(r.delivered, string(d.Payload())); visit != nil {
						visit(q, d)
					}
				}
				q.Recycle()
			}
		}
	}
}

// await drains until n packets have been received since open.
func (r *rig) await(n int) {
	r.t.Helper()
	testutil.Eventually(r.t, "packets", func() bool {
		r.drain(nil)
		return r.received >= n
	})
}

func (r *rig) ringDrops() int {
	var total drop.Counts
	r.Drops(&total)
	return int(total[drop.XDPRing])
}

func (r *rig) wantMode(mode string) {
	r.t.Helper()
	if got := r.Info().Features["mode"]; got != mode {
		r.t.Fatalf("mode %s, want %s: %v", got, mode, r.Info())
	}
}

func (r *rig) wantWarning(part string) {
	r.t.Helper()
	if !strings.Contains(strings.Join(r.Info().Warnings, "\n"), part) {
		r.t.Errorf("no warning has %q: %q", part, r.Info().Warnings)
	}
}

// listen opens a kernel socket on a port, and returns what takes its datagrams so far.
func listen(t *testing.T, port int) (take func() []string) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	testutil.Check(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	testutil.Check(t, unix.Bind(fd, &unix.SockaddrInet6{Port: port}))
	return func() (payloads []string) {
		for buffer := make([]byte, 1<<16); ; {
			n, err := unix.Read(fd, buffer)
			if err != nil {
				return payloads
			}
			payloads = append(payloads, string(buffer[:n]))
		}
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("got error %v, want one with %q", err, part)
	}
}

// inEachMode runs a test in the modes that veth has, each in a namespace of its own.
func inEachMode(t *testing.T, queues int, test func(t *testing.T, r *rig, opts Options)) {
	for _, mode := range []string{Copy, Generic} {
		t.Run(mode, func(t *testing.T) {
			if testutil.Isolate(t) {
				test(t, newRig(t, queues), Options{Mode: mode})
			}
		})
	}
}
