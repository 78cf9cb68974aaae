package conformance

import (
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

// testReplacingRules goes between sets of rules that all cover the traffic.
func testReplacingRules(t *testing.T, s *site) {
	r := s.start(t, nil)
	record := r.recorder("any")
	var flows []*engine.Flow
	replace := func(rules ...string) {
		change := engine.Change{Remove: flows}
		for _, rule := range rules {
			change.Add = append(change.Add, engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return record }})
		}
		var err error
		flows, err = r.Apply(t.Context(), change)
		testutil.Check(t, err)
	}
	replace("udp:9000")
	r.expect(s.underTraffic(t, r, "any", func() {
		for range 3 {
			replace("udp:9000,src=198.18.0.0/31", "udp:9000,src=198.18.0.2/31", "udp:[::]:9000")
			replace("udp:198.18.0.2:9000")
			replace("udp:198.18.0.2:9000")
			replace("udp:0.0.0.0:9000,src=198.18.0.1")
			replace("udp:198.18.0.2:9000,src=198.18.0.0/24", "udp:9001")
			replace("udp:9000")
		}
	})...)
	replace()
	if stats := r.stop(); sum(stats.Drops) != 0 || s.card != nil && s.card.Rules() != 0 {
		t.Errorf("drops: %v", stats.Drops)
	}
}

// testFailedChange tries to move a flow and add one whose port is taken.
func testFailedChange(t *testing.T, s *site) {
	r := s.start(t, nil)
	old := r.record("udp:9000")
	listen(t, at(host4, 9002))
	change := engine.Change{Remove: []*engine.Flow{old}}
	for _, rule := range []string{"udp:198.18.0.2:9000", "udp:9001", "udp:9002"} {
		change.Add = append(change.Add, engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: func(int) tile.Handler { return r.recorder(rule) }})
	}
	r.expect(s.underTraffic(t, r, "udp:9000", func() {
		for range 10 {
			if _, err := r.Apply(t.Context(), change); !errors.Is(err, engine.ErrInUse) {
				t.Errorf("the change gave %v", err)
			}
		}
	})...)
	listen(t, at(host4, 9001)) // it is free again
	if stats := r.stop(); len(stats.Flows) != 1 || stats.Flows[0].Delivered != stats.Received || sum(stats.Drops) != 0 {
		t.Errorf("flows %v, drops %v", stats.Flows, stats.Drops)
	}
}

// testLargerMTU sends a frame that the queues had no room for when they were opened.
func testLargerMTU(t *testing.T, s *site) {
	r := s.start(t, nil, "udp:9000")
	s.veth.Sh("ip link set wire mtu 3000")
	testutil.Sh(t, "ip link set eth0 mtu 3000")
	defer s.veth.Sh("ip link set wire mtu 1500")
	defer testutil.Sh(t, "ip link set eth0 mtu 1500")
	r.awaitEvent(engine.DeviceRestored)
	large := spec{Payload: make([]byte, 2900)}
	s.wire.inject(t, large.Build())
	r.expect(deliveryOf("udp:9000", large))
	if stats := r.stop(); stats.ReceivedByKernel != 0 {
		t.Error("the frame came through the kernel")
	}
}

// testMoreQueues takes every port, so no kernel socket could make up for a queue
// that is not served.
func testMoreQueues(t *testing.T, s *site) {
	testutil.NeedTool(t, "ethtool")
	s.veth.Sh("ethtool -L wire tx 1") // XDP on veth needs a queue for each of the far end's
	// The kernel frees the queues of the last case's sockets some time after they close.
	testutil.Eventually(t, "the queues to be free", func() bool { return exec.Command("ethtool", "-L", "eth0", "rx", "1").Run() == nil })
	r := s.start(t, nil, "udp:*")
	testutil.Sh(t, fmt.Sprint("ethtool -L eth0 rx ", s.queues))
	testutil.Eventually(t, "all queues to be served", func() bool { return r.Info().Ports[len(r.Info().Ports)-1].Features["queues"] == strconv.Itoa(s.queues) })
	s.veth.Sh(fmt.Sprint("ethtool -L wire tx ", s.queues))
	frames, want := stream("udp:*", spec{}, 1000)
	s.wire.inject(t, frames...)
	r.expect(want...)
	if stats := r.stop(); stats.Tiles[1].Received == 0 {
		t.Errorf("the new queues brought nothing: %+v", stats.Tiles)
	}
}

func TestAFXDPWithFewerSendQueues(t *testing.T) {
	testutil.NeedTool(t, "ethtool")
	if !testutil.Isolate(t) {
		return
	}
	s := vethSite(t, 4, engine.Config{Backend: engine.AFXDP, Tiles: 3})
	testutil.Sh(t, "ethtool -L eth0 tx 1")
	r := s.start(t, nil)
	r.add("udp:9000", func(b *tile.Batch) {
		for _, p := range b.Packets() {
			if err := b.Reply(&p, p.Payload()); err != nil {
				t.Error(err)
			}
		}
	})
	const requests = 64
	frames, _ := stream("udp:9000", spec{}, requests)
	s.wire.inject(t, frames...)
	s.awaitSent(t, requests)
	if stats := r.stop(); stats.Sent != requests || stats.SentByKernel == 0 {
		t.Errorf("tiles with no send queue should reply through the kernel: %+v", stats)
	}
}
