package main

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

var receiveBenchmarks = []benchmark{
	{"rx_cold_dpdk", true, receiveJob{limit: 0.5, cold: true}.againstDPDK()},
	{"rx_cold_c", true, receiveJob{limit: 0.9, cold: true}.againstC()},
	{"rx_hot_dpdk", false, receiveJob{}.againstDPDK()},
	{"mlx5_rx", true, receiveJob{limit: 0.95}.againstC()},
	{"mlx5_rx_gre", true, receiveJob{limit: 1, tunnel: testframe.GRE}.againstC()},
	{"rx_burst1_dpdk", true, receiveJob{limit: 0.9, burst: 1}.againstDPDK()},
	{"rx_compressed_dpdk", true, receiveJob{limit: 0.75, compressed: true}.againstDPDK()},
	{"rx_flows1024_dpdk", true, receiveJob{limit: 0.75, flows: 1024}.againstDPDK()},
	{"mlx5_rx_burst1", false, receiveJob{burst: 1}.againstC()},
	{"mlx5_rx_burst8", false, receiveJob{burst: 8}.againstC()},
	{"mlx5_rx_1200", false, receiveJob{payload: 1200}.againstC()},
	{"mlx5_rx_big_pool", false, receiveJob{payload: 1200, ring: 32768}.againstC()},
	{"mlx5_rx_flows4", false, receiveJob{flows: 4}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_flows64", false, receiveJob{flows: 64, limit: 1.5}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_flows1024", false, receiveJob{flows: 1024, limit: 1.5}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_kept", false, receiveJob{payload: 1200, handler: keeping}.against(receiveJob{payload: 1200, handler: copying}, "copying")},
}

const (
	firstPort                       = 9000 // flows take the ports from here on
	smallestPayload, largestPayload = 18, 127
)

// A receiveJob's zero fields mean one flow with payloads of mixed sizes, still in
// the cache, in bursts of 64, on a ring of the default size.
type receiveJob struct {
	payload, burst, ring, flows int
	tunnel                      testframe.Tunnel // GRE, VXLAN or none
	cold, compressed            bool
	limit                       float64
	handler                     func(*receiver) tile.Handler // if not the plain one
	sender                      *send.Sender                 // if the handler sends

	rules int                                          // for each flow
	rule  func(r *flow.Rule, s *testframe.Spec, n int) // narrows a flow's nth rule, and makes its frame fit
}

func (j receiveJob) filled() receiveJob {
	j.burst = cmp.Or(j.burst, backend.BurstSize)
	j.ring = cmp.Or(j.ring, 4096)
	j.flows = cmp.Or(j.flows, 1)
	j.rules = cmp.Or(j.rules, 1)
	return j
}

// lap returns the packets in a lap: less than a ring, as DPDK reposts late.
func (j receiveJob) lap() int { return j.filled().ring - 4*backend.BurstSize }

// traffic returns the job's rules, and a script of packets that meet them at random.
func (j receiveJob) traffic() ([]classify.Entry, *script) {
	var entries []classify.Entry
	var specs []testframe.Spec
	for id := range uint16(j.flows) {
		rule := flow.Rule{Port: firstPort + id}
		spec := testframe.Spec{Dst: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.2"), rule.Port)}
		spec.Tunnel = j.tunnel
		switch j.tunnel {
		case testframe.GRE:
			rule.Tunnel = flow.GRE
		case testframe.VXLAN:
			rule.Tunnel = flow.VXLAN
		}
		for n := range j.rules {
			if j.rule != nil {
				j.rule(&rule, &spec, n)
			}
			entries = append(entries, classify.Entry{Rule: rule, Flow: id})
			specs = append(specs, spec)
		}
	}
	s := &script{scriptHeader: scriptHeader{Ring: uint32(j.ring), Stride: uint32(frameStride), Burst: uint32(j.burst), Flows: uint32(j.flows)}}
	if j.cold {
		s.Cold = 1
	}
	// Payloads are drawn apart from rules, so that jobs with different rules have the same digest.
	rules, payloads := rand.New(rand.NewPCG(1, 2)), rand.New(rand.NewPCG(3, 4))
	for i := range j.lap() {
		spec := specs[rules.IntN(len(specs))]
		size := cmp.Or(j.payload, smallestPayload+payloads.IntN(largestPayload-smallestPayload+1))
		spec.Payload = bytes.Repeat([]byte{byte(i)}, size)
		s.add(spec.Build(), j.tunnel != testframe.None)
	}
	if j.compressed {
		s.compress()
	}
	return entries, s
}

// A peerStarter starts one variant of a peer on a saved script.
type peerStarter func(s *session, script string) (*cPeer, error)

func (j receiveJob) againstC() func(*session) (result, error) {
	variant := func(flags ...string) peerStarter {
		return func(s *session, script string) (*cPeer, error) { return startC(s, "rx", flags, script) }
	}
	return j.againstFastest(variant(), variant("-DPREFETCH"))
}

func (j receiveJob) againstDPDK() func(*session) (result, error) {
	variant := func(args ...string) peerStarter {
		return func(s *session, script string) (*cPeer, error) {
			return startDPDK(s, "dpdk_rx", nil, append([]string{script}, args...)...)
		}
	}
	return j.againstFastest(variant("vector", "prefetch"), variant("vector", "plain"), variant("scalar", "prefetch"), variant("scalar", "plain"))
}

func (j receiveJob) againstFastest(variants ...peerStarter) func(*session) (result, error) {
	return pinned(func(s *session) (r result, err error) {
		ours := newReceiver(j)
		defer ours.close()
		script, err := ours.card.script.save(s.dir)
		if err != nil {
			return r, err
		}
		var peers []*cPeer
		for _, start := range variants {
			p, err := start(s, script)
			if err != nil {
				return r, err
			}
			defer p.stop()
			peers = append(peers, p)
		}
		r, err = raceC(s, ours, j.lap(), peers...)
		r.Limit = j.limit
		return r, err
	})
}

func (j receiveJob) against(other receiveJob, name string) func(*session) (result, error) {
	return pinned(func(s *session) (result, error) {
		ours, peer := newReceiver(j), newReceiver(other)
		defer ours.close()
		defer peer.close()
		r, err := raceOurs(s, ours, peer, j.lap())
		r.Limit, r.Note = j.limit, "against "+name
		return r, err
	})
}

// A receiver is a real tile with what an engine gives it: a real mlx5 receive
// queue, and the queue of the companion sockets.
type receiver struct {
	cardMemory
	job    receiveJob
	tile   *loop.Tile
	card   receiveCard
	digest uint64
}

func newReceiver(j receiveJob) *receiver {
	j = j.filled()
	r := &receiver{job: j}
	entries, script := j.traffic()
	var rules atomic.Pointer[classify.Table]
	rules.Store(classify.New(entries))
	r.tile = must(loop.New(loop.Config{Rules: &rules, Sender: cmp.Or(j.sender, send.New(nil, nil))}))
	r.mapped.Push(r.tile.Close)
	for id := range uint16(j.flows) {
		handler := r.handle
		if j.handler != nil {
			handler = j.handler(r)
		}
		r.tile.SetSink(id, &loop.Sink{Handler: loop.HandlerOf(handler)})
	}

	const spares = 1024
	r.card = receiveCard{script: script, wq: r.ring(j.ring, ring.SegmentSize), cq: r.ring(j.ring, ring.CQESize)}
	queue := ring.NewRX(ring.RXConfig{
		WQ: r.card.wq, CQ: ring.NewCQ(r.card.cq, 0), Pool: mem.NewPool(r.frames(j.ring+spares), frameStride, j.ring, spares),
		Room: frameRoom, Channel: uverbs.NoChannel, Compressed: j.compressed, Failed: func(err error) { panic(err) },
	}, j.ring+spares)
	r.tile.SetQueues(0, []backend.Queue{queue})

	monitor := host.NewMonitor(host.Linux{})
	r.mapped.Push(monitor.Close)
	sockets := must(socket.Open(backend.Config{Host: monitor, Tiles: 1, Report: func(backend.Event) {}}, socket.Options{Companion: true}))
	r.mapped.Push(sockets.Close)
	r.tile.SetQueues(loop.Sockets, sockets.Queues(0))
	return r
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (r *receiver) handle(b *tile.Batch) {
	var sum uint64
	packets := b.Packets()
	for i := range packets {
		if payload := packets[i].Payload(); len(payload) > 0 {
			sum += uint64(len(payload)) + uint64(payload[0])
		}
	}
	r.digest += sum
}

func (r *receiver) lap() time.Duration { return r.card.lap(r.tile.Step) }

func (r *receiver) takeDigest() (d uint64) {
	d, r.digest = r.digest, 0
	return d
}
