package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

var forwardBenchmarks = []benchmark{
	{"forward_mlx5_dpdk", true, forwardJob{copies: 1, members: 1, limit: 1}.againstDPDK},
	{"forward_copies4_dpdk", false, forwardJob{copies: 4, members: 1}.againstDPDK},
	{"forward_pool16_dpdk", false, forwardJob{copies: 1, members: 16}.againstDPDK},
	{"forward_afxdp", true, forwardAgainstTestpmd},
	{"forward_bypass_kernel", true, forwardAgainstKernel(",keep-source", 0.7)},
	{"forward_bypass_gso", false, forwardAgainstKernel("", 0)},
}

// exporters is how many addresses the forwarded packets come from.
const exporters = 1000

// A forwardJob gives cold packets of mixed sizes to the daemon's outputs: so many
// copies, each to a pool of so many members. Collectors differ in their ports.
type forwardJob struct {
	copies, members int
	limit           float64
}

// A forwarder is a receiver whose handler is the daemon's.
type forwarder struct {
	*receiver
	out     *sendCard
	outputs []output.Output
	copies  int
}

func (j forwardJob) againstDPDK(s *session) (result, error) {
	way, err := s.newRouted() // its goroutines stay off the pinned thread
	if err != nil {
		return result{}, err
	}
	defer way.close()
	return pinned(func(s *session) (result, error) { return j.race(s, way) })(s)
}

func (j forwardJob) race(s *session, way *routed) (r result, err error) {
	ours, err := j.newForwarder(way)
	if err != nil {
		return r, err
	}
	defer ours.close()
	script, err := ours.card.script.save(s.dir)
	if err != nil {
		return r, err
	}
	sizes := []string{fmt.Sprint("-DCOPIES=", j.copies), fmt.Sprint("-DMEMBERS=", j.members)}
	var peers []*cPeer
	for _, receive := range []string{"vector", "scalar"} {
		for _, fetch := range []string{"prefetch", "plain"} {
			p, err := startDPDK(s, "dpdk_forward", sizes, script, receive, fetch, way.dst.Addr().String(), nearMAC, sinkMAC)
			if err != nil {
				return r, err
			}
			defer p.stop()
			peers = append(peers, p)
		}
	}
	r, err = raceC(s, ours, ours.job.lap(), peers...)
	r.Limit = j.limit
	return r, err
}

func (j forwardJob) newForwarder(way *routed) (*forwarder, error) {
	f := &forwarder{copies: j.copies}
	for c := range j.copies {
		var pool []string
		for m := range j.members {
			pool = append(pool, fmt.Sprint(way.dst.Addr(), ":", firstPort+c*j.members+m))
		}
		spec, err := output.Parse("udp:" + strings.Join(pool, "+") + ",keep-source,bypass")
		if err != nil {
			return nil, errors.Join(err, f.closeOutputs())
		}
		o, err := spec.Prepare(context.Background(), output.Env{Log: zap.NewNop()})
		if err != nil {
			return nil, errors.Join(err, f.closeOutputs())
		}
		o.Commit()
		f.outputs = append(f.outputs, o)
	}
	sender := newSender()
	f.receiver = newReceiver(receiveJob{
		cold: true, sender: sender,
		handler: func(*receiver) tile.Handler { return output.NewHandler(f.outputs, "feed", 0) },
	})
	spreadSources(f.card.script)
	f.mapped.Push(f.closeOutputs)
	f.out = f.newSendCard()
	sender.SetRing(0, f.out.ring, way.router.NewCache())
	if err := f.awaitRoutes(); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

// spreadSources has each packet come from one of the exporters, at random.
func spreadSources(s *script) {
	const headers = 42
	random := rand.New(rand.NewPCG(5, 6))
	for i := range s.packets {
		n := random.IntN(exporters)
		s.packets[i].frame = testframe.Spec{
			Src:     netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 19, byte(n >> 8), byte(n)}), 4739),
			Dst:     netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, 0, 2}), firstPort),
			Payload: s.packets[i].frame[headers:],
		}.Build()
	}
}

// awaitRoutes runs laps until all of one goes by the ring.
func (f *forwarder) awaitRoutes() error {
	for range 100 {
		before := f.out.ring.Posted
		f.lap()
		if int(f.out.ring.Posted-before) == f.copies*f.job.lap() {
			f.takeDigest()
			return nil
		}
		time.Sleep(20 * time.Millisecond)
	}
	return errors.New("the outputs do not send by the ring")
}

func (f *forwarder) closeOutputs() (err error) {
	for _, o := range f.outputs {
		err = errors.Join(err, o.Close())
	}
	return err
}

func (f *forwarder) lap() time.Duration {
	before := f.out.ring.Posted
	took := f.card.lap(func() int {
		taken := f.tile.Step()
		f.out.complete()
		return taken
	})
	f.digest += uint64(f.out.ring.Posted-before) + f.out.digest(uint32(f.copies*backend.BurstSize))
	return took
}
