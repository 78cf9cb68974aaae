package socket

import (
	"bytes"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

var (
	addr      = netip.MustParseAddr
	addrPort  = netip.MustParseAddrPort
	loopback4 = addr("127.0.0.1")
	anySource netip.AddrPort
)

// A rig plays the engine. A rule's flow number is its place in the list.
type rig struct {
	*Device
	t       testing.TB
	rules   atomic.Pointer[classify.Table]
	drops   drop.Counts
	burst   backend.Burst
	current []flow.Rule
	events  chan backend.Event
}

type arrived struct {
	src, dst netip.AddrPort
	payload  []byte
	flow     uint16
	tile     int
	encap    packet.Encap
	flags    packet.Flags
	vlan     uint16
}

func newRig(t testing.TB, cfg backend.Config, opts Options) *rig {
	t.Helper()
	cfg.Tiles, cfg.Spares = max(cfg.Tiles, 1), 4
	if cfg.Host == nil {
		cfg.Host = testutil.Monitor(t)
	}
	events := make(chan backend.Event, 1000)
	cfg.Report = func(e backend.Event) {
		select {
		case events <- e:
		default:
		}
	}
	opts.Spread = opts.Spread || !opts.Companion
	d, err := Open(cfg, opts)
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, d.Close()) })
	r := &rig{Device: d, t: t, events: events}
	r.rules.Store(classify.New(nil))
	return r
}

func parse(texts ...string) (rules []flow.Rule) {
	for _, text := range texts {
		rules = append(rules, testutil.Must(flow.Parse(text)))
	}
	return rules
}

func tableOf(rules []flow.Rule) *classify.Table {
	var entries []classify.Entry
	for i, rule := range rules {
		entries = append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
	}
	return classify.New(entries)
}

// change replaces all the rules, as an engine does. Drain runs before the old sockets close.
func (r *rig) change(rules []flow.Rule, drain func()) error {
	if err := r.Bind(rules); err != nil {
		return err
	}
	if err := r.Add(rules); err != nil {
		r.Release(rules)
		return err
	}
	testutil.Check(r.t, r.Remove(r.current))
	drain()
	r.rules.Store(tableOf(rules))
	r.Release(r.current)
	r.current = rules
	return nil
}

func (r *rig) try(texts ...string) error { return r.change(parse(texts...), func() {}) }

func (r *rig) steer(texts ...string) {
	r.t.Helper()
	testutil.Check(r.t, r.try(texts...))
}

// listen steers one flow on a free port.
func (r *rig) listen(on netip.Addr) netip.AddrPort {
	rule := testutil.Must(r.BindFree(flow.Rule{Addr: on}))
	r.steer(rule.String())
	r.Release([]flow.Rule{rule})
	return netip.AddrPortFrom(on, rule.Port)
}

func (r *rig) poll(q backend.Queue) int {
	r.burst.N, r.burst.Bytes, r.burst.Mixed, r.burst.Rules, r.burst.Drops = 0, 0, 0, &r.rules, &r.drops
	return q.Poll(&r.burst)
}

// drain takes what waits now.
func (r *rig) drain() (got []arrived) {
	for tile, q := range r.queues {
		for r.poll(q) > 0 {
			for _, d := range r.burst.Descs[:r.burst.N] {
				if d.Flags&(packet.ViaKernel|packet.Kept) != packet.ViaKernel {
					r.t.Errorf("flags %v", d.Flags)
				}
				got = append(got, arrived{d.Src(), d.Dst(), bytes.Clone(d.Payload()), d.Flow, tile, d.Encap, d.Flags, packet.FirstVLAN(d.Head())})
			}
			q.Recycle()
		}
	}
	return got
}

// expect waits for exactly n packets.
func (r *rig) expect(n int) (got []arrived) {
	r.t.Helper()
	testutil.Eventually(r.t, "packets", func() bool {
		got = append(got, r.drain()...)
		return len(got) >= n
	})
	if got = append(got, r.drain()...); len(got) != n {
		r.t.Fatalf("got %d packets, want %d", len(got), n)
	}
	return got
}

func (r *rig) kernelDrops() int {
	var total drop.Counts
	r.Drops(&total)
	return int(total[drop.SocketBuffer])
}

// account drains until n packets have arrived or been dropped by the kernel.
func (r *rig) account(n int) (received int) {
	r.t.Helper()
	testutil.Eventually(r.t, "every packet to be accounted for", func() bool {
		received += len(r.drain())
		return received+r.kernelDrops() >= n
	})
	if dropped := r.kernelDrops(); received+dropped != n {
		r.t.Fatalf("%d received and %d dropped, of %d", received, dropped, n)
	}
	return received
}

func bound(t testing.TB, on netip.Addr) *net.UDPConn {
	conn := testutil.Must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(on, 0))))
	t.Cleanup(func() { conn.Close() })
	return conn
}

func inPeer(t testing.TB, peer *testutil.Peer, on string) (conn *net.UDPConn) {
	peer.Do(func() error { conn = bound(t, addr(on)); return nil })
	return conn
}

func nameOf(conn *net.UDPConn) netip.AddrPort { return conn.LocalAddr().(*net.UDPAddr).AddrPort() }

func send(conn *net.UDPConn, to netip.AddrPort, n int, payload []byte) {
	for range n {
		testutil.Must(conn.WriteToUDPAddrPort(payload, to))
	}
}

func receive(t testing.TB, conn *net.UDPConn) ([]byte, netip.AddrPort) {
	t.Helper()
	testutil.Check(t, conn.SetReadDeadline(time.Now().Add(30*time.Second)))
	b := make([]byte, 1<<16)
	n, from, err := conn.ReadFromUDPAddrPort(b)
	testutil.Check(t, err)
	return b[:n], from
}

func pattern(size, seed int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i*7 + i>>8 + seed)
	}
	return b
}
