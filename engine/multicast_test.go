package engine_test

import (
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/tile"
)

func TestASnoopingBridgeLearnsOfGroupsOnAFXDP(t *testing.T) {
	testutil.NeedTool(t, "bridge")
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	peer.Sh("ip link add switch type bridge mcast_snooping 1 && ip link set " + testutil.PeerLink + " master switch && ip link set switch up")
	e, err := engine.Open(engine.Config{Interface: testutil.HostLink, Backend: engine.AFXDP, RingSize: 64})
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	for group, rule := range map[string]string{"239.1.2.3": "udp:239.1.2.3:5000", "ff05::123": "udp:[ff05::123]:5000"} {
		if _, err := e.AddFlow(engine.FlowConfig{Rule: flow.MustParse(rule), NewHandler: always(func(*tile.Batch) {})}); err != nil {
			t.Fatal(err)
		}
		testutil.Eventually(t, "the bridge to learn of "+group, func() bool { return strings.Contains(peer.Sh("bridge mdb show"), group) })
	}
}
