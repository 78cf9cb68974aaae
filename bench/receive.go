package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/tile"
)

var mlx5Benchmarks = []benchmark{
	{"mlx5_rx", true, receiveJob{limit: 1}.againstC()},
	{"mlx5_rx_gre", true, receiveJob{limit: 1, gre: true}.againstC()},
	{"mlx5_rx_burst1", false, receiveJob{burst: 1}.againstC()},
	{"mlx5_rx_burst8", false, receiveJob{burst: 8}.againstC()},
	{"mlx5_rx_1200", false, receiveJob{payload: 1200}.againstC()},
	{"mlx5_rx_big_pool", false, receiveJob{payload: 1200, ring: 32768}.againstC()},
	{"mlx5_rx_flows4", false, receiveJob{flows: 4}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_flows64", false, receiveJob{flows: 64, limit: 1.5}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_flows1024", false, receiveJob{flows: 1024, limit: 1.5}.against(receiveJob{}, "one flow")},
	{"mlx5_rx_kept", false, receiveJob{payload: 1200, handler: keeping}.against(receiveJob{payload: 1200, handler: copying}, "copying")},

	{"rule_family", false, ruleRow(1.3, receiveJob{rule: func(r *flow.Rule, _ *testframe.Spec, _ int) { r.Addr = netip.IPv4Unspecified() }})},
	{"rule_addr6", false, ruleRow(1.3, receiveJob{rule: toAddr6})},
	{"rule_src", false, ruleRow(1.3, receiveJob{rule: fromSource})},
	{"rule_vlan", false, ruleRow(1.3, receiveJob{rule: onVLAN})},
	{"rule_key", false, ruleRow(1.3, receiveJob{rule: withKey, gre: true})},
	{"rule_groups1024", false, ruleRow(2.5, receiveJob{rule: toGroup, rules: 1024})},
	{"rule_src1024", false, ruleRow(2.5, receiveJob{rule: fromSource, rules: 1024})},
	{"rule_src10240", false, receiveJob{rule: fromSource, rules: 10240, limit: 2}.against(receiveJob{rule: fromSource, rules: 1024}, "1,024 sources")},
}

// ruleRow races a job against the same one with a rule that names only the port.
func ruleRow(limit float64, j receiveJob) func(*session) (result, error) {
	j.limit = limit
	return j.against(receiveJob{gre: j.gre}, "the port alone")
}

// scattered returns the nth of 65,536 addresses, which are in no order.
func scattered(first, second byte, n int) netip.Addr {
	const odd = 40503
	host := uint16(n * odd)
	return netip.AddrFrom4([4]byte{first, second, byte(host >> 8), byte(host)})
}

func fromSource(r *flow.Rule, s *testframe.Spec, n int) {
	s.Src = netip.AddrPortFrom(scattered(198, 19, n), 5000)
	r.Src = netip.PrefixFrom(s.Src.Addr(), 32)
}

func toGroup(r *flow.Rule, s *testframe.Spec, n int) {
	r.Addr = scattered(239, 1, n)
	s.Dst = netip.AddrPortFrom(r.Addr, r.Port)
}

func toAddr6(r *flow.Rule, s *testframe.Spec, _ int) {
	r.Addr = netip.MustParseAddr("fd00::2")
	s.Dst = netip.AddrPortFrom(r.Addr, r.Port)
}

func onVLAN(r *flow.Rule, s *testframe.Spec, _ int) {
	r.VLAN = 5
	s.VLANs = []uint16{r.VLAN}
}

func withKey(r *flow.Rule, s *testframe.Spec, _ int) {
	r.Key, r.HasKey = 7, true
	s.Key = r.Key
}

// A receiveJob's zero fields mean one flow of 60-byte frames, in bursts of 64,
// on a ring of the default size.
type receiveJob struct {
	payload, burst, ring, flows int
	gre                         bool
	limit                       float64
	handler                     func(*receiver) tile.Handler // if not the plain one

	rules int                                          // for each flow
	rule  func(r *flow.Rule, s *testframe.Spec, n int) // narrows a flow's nth rule, and makes its frame fit
}

func (j receiveJob) filled() receiveJob {
	j.payload, j.burst, j.ring, j.flows = cmp.Or(j.payload, 18), cmp.Or(j.burst, backend.BurstSize), cmp.Or(j.ring, 4096), cmp.Or(j.flows, 1)
	j.rules = cmp.Or(j.rules, 1)
	return j
}

func (j receiveJob) againstC() func(*session) (result, error) {
	j = j.filled()
	return pinned(func(s *session) (r result, err error) {
		ours := newReceiver(j)
		defer ours.close()
		var peers []*cPeer
		for _, defines := range [][]string{nil, {"-DPREFETCH"}} {
			p, err := startC(s, "rx", defines, strconv.Itoa(j.ring), strconv.Itoa(frameStride), strconv.Itoa(j.burst), hex.EncodeToString(ours.frames[0]))
			if err != nil {
				return r, err
			}
			defer p.stop()
			peers = append(peers, p)
		}
		r, err = raceC(s, ours, j.ring, peers...)
		r.Limit = j.limit
		return r, err
	})
}

func (j receiveJob) against(other receiveJob, name string) func(*session) (result, error) {
	j = j.filled()
	return pinned(func(s *session) (result, error) {
		ours, peer := newReceiver(j), newReceiver(other.filled())
		defer ours.close()
		defer peer.close()
		rounds, laps := s.schedule(j.ring)
		var digests [2]uint64
		timer := func(side int, r *receiver) func() (float64, error) {
			return func() (ns float64, err error) {
				ns, digests[side], err = medianLap(r, laps)
				return ns / float64(j.ring), err
			}
		}
		r, err := alternate(rounds, timer(0, ours), timer(1, peer))
		if err == nil && digests[0] != digests[1] {
			err = fmt.Errorf("the two sides did different work: digests %d", digests)
		}
		r.Limit, r.Note = j.limit, "against "+name
		return r, err
	})
}

var (
	frameRoom   = backend.FrameRoom(1500)
	frameStride = backend.FrameStride(frameRoom)
)

// A cardMemory is mapped as the driver maps it. The benchmark plays the card.
type cardMemory struct{ mapped undo.Stack }

func (m *cardMemory) keep(r *mem.Region, err error) *mem.Region {
	if err != nil {
		panic(err)
	}
	m.mapped.Push(r.Close)
	return r
}

func (m *cardMemory) frames(n int) *mem.Region {
	return m.keep(mem.MapHuge(mem.System{}, n*frameStride))
}

func (m *cardMemory) pages(size int) uintptr {
	return mem.Addr(m.keep(mem.Map(mem.System{}, size)).Bytes)
}

func (m *cardMemory) ring(size, entry int) ring.Memory {
	return ring.Memory{Entries: m.pages(size * entry), Size: size, Record: m.pages(8)}
}

func (m *cardMemory) close() { _ = m.mapped.Run() }

// A receiver is a real tile on a real mlx5 receive queue.
type receiver struct {
	cardMemory
	job      receiveJob
	tile     *loop.Tile
	pool     *mem.Pool
	cqes     [][ring.CQESize]byte
	frames   [][]byte // by rule
	order    []int    // the rule of each slot
	produced uint32
	digest   uint64
}

func newReceiver(j receiveJob) *receiver {
	r := &receiver{job: j}
	var rules atomic.Pointer[classify.Table]
	var err error
	if r.tile, err = loop.New(loop.Config{Rules: &rules, Sender: send.New(nil, nil)}); err != nil {
		panic(err)
	}
	r.mapped.Push(r.tile.Close)
	var entries []classify.Entry
	for id := range uint16(j.flows) {
		rule := flow.Rule{Port: 9000 + id}
		spec := testframe.Spec{Dst: netip.AddrPortFrom(netip.MustParseAddr("198.18.0.2"), rule.Port), Payload: bytes.Repeat([]byte{7}, j.payload)}
		if j.gre {
			rule.Tunnel, spec.Tunnel = flow.GRE, testframe.GRE
		}
		for n := range j.rules {
			if j.rule != nil {
				j.rule(&rule, &spec, n)
			}
			entries = append(entries, classify.Entry{Rule: rule, Flow: id})
			r.frames = append(r.frames, spec.Build())
		}
		handler := r.handle
		if j.handler != nil {
			handler = j.handler(r)
		}
		r.tile.SetSink(id, &loop.Sink{Handler: loop.HandlerOf(handler)})
	}
	rules.Store(classify.New(entries))
	random := rand.New(rand.NewPCG(1, 2))
	for range j.ring {
		r.order = append(r.order, random.IntN(len(r.frames)))
	}
	cq := ring.NewCQ(r.ring(j.ring, ring.CQESize), 0)
	const spares = backend.BurstSize
	r.pool, r.cqes = mem.NewPool(r.cardMemory.frames(j.ring+spares), frameStride, j.ring, spares), mem.Slice[[ring.CQESize]byte](cq.Entries, j.ring)
	for i := range spares { // a lap rewrites only the others
		copy(mem.Slice[byte](r.pool.Frame(j.ring+i), frameRoom), r.frames[0])
	}
	cfg := ring.RXConfig{WQ: r.ring(j.ring, ring.SegmentSize), CQ: cq, Pool: r.pool, Room: frameRoom, Channel: uverbs.NoChannel}
	r.tile.SetQueues(0, []backend.Queue{ring.NewRX(cfg, j.ring+spares)})
	return r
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

func (r *receiver) complete(n int) {
	cqes, size, i := r.cqes, uint32(r.job.ring), r.produced
	for r.produced += uint32(n); i != r.produced; i++ {
		cqes[i&(size-1)][63] = 0x20 | byte(min(i&size, 1))
	}
}

// lap does as its namesake in c/rx.c.
func (r *receiver) lap() time.Duration {
	j := r.job
	for i := range r.cqes {
		frame, e := r.frames[r.order[i]], &r.cqes[i]
		copy(mem.Slice[byte](r.pool.Frame(i), frameRoom), frame)
		if e[28] = 7; j.gre {
			e[0] = 1
		}
		binary.BigEndian.PutUint32(e[44:], uint32(len(frame)))
		binary.LittleEndian.PutUint64(e[48:], uint64(i))
	}
	if j.burst == backend.BurstSize {
		r.complete(j.ring)
	}
	start := time.Now()
	for i := 0; i < j.ring; i += j.burst {
		if j.burst < backend.BurstSize {
			r.complete(j.burst)
		}
		r.tile.Step()
	}
	return time.Since(start)
}

func (r *receiver) takeDigest() (d uint64) {
	d, r.digest = r.digest, 0
	return d
}
