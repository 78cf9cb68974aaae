package afxdp

import (
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/afxdp/xsk"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// setQueues changes the host's end of the veth, and waits for the monitor to hear of it.
func (r *rig) setQueues(counts string, rx int) {
	r.t.Helper()
	testutil.NeedTool(r.t, "ethtool")
	testutil.Sh(r.t, "ethtool -L eth0 "+counts)
	testutil.Eventually(r.t, "the new queue count", func() bool {
		return testutil.Must(host.LinkByName(r.host.Links(), testutil.HostLink)).RXQueues == rx
	})
}

// openOnOneQueue returns with four queues in use, of which the device serves one.
// In generic mode a veth would put every frame on the first.
func (r *rig) openOnOneQueue() {
	r.t.Helper()
	r.setQueues("rx 1 tx 1", 1)
	r.peer.Sh("ethtool -L wire tx 1")
	r.open(r.config(2), Options{Mode: Copy}, "udp:*")
	r.wantWarning("only 1 of 2 tiles")
	r.wantGrowth(false)
	r.setQueues("rx 4 tx 4", 4)
	r.peer.Sh("ethtool -L wire tx 4")
}

func (r *rig) wantGrowth(want bool) {
	r.t.Helper()
	if grew, err := r.Grow(); grew != want || err != nil {
		r.t.Fatalf("grew: %v, %v", grew, err)
	}
}

func (r *rig) wantFourQueuesServed() {
	r.t.Helper()
	used := map[backend.Queue]bool{}
	for i := range 1000 {
		r.inject(frameFromPort(i))
		testutil.Eventually(r.t, "a packet", func() bool {
			r.drain(func(q backend.Queue, _ *packet.Desc) { used[q] = true })
			return len(r.delivered) == i+1
		})
	}
	info := r.Info()
	if len(used) != 4 || info.Features["queues"] != "4" || strings.Contains(strings.Join(info.Warnings, ""), "tiles") || r.SendRing(1) == nil {
		r.t.Errorf("packets came on %d queues: %v", len(used), info)
	}
}

func TestGrowServesNewQueues(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 4)
	r.openOnOneQueue()
	r.wantGrowth(true)
	r.wantGrowth(false)
	if exec.Command("ethtool", "-L", "eth0", "rx", "1", "tx", "1").Run() == nil {
		t.Fatal("the kernel removed queues that have sockets")
	}
	r.wantFourQueuesServed()
}

func TestAFailedGrowCanBeRetried(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 4)
	r.openOnOneQueue()
	cfg := r.socketConfig
	cfg.Queue = 2
	rival := testutil.Must(xsk.Open(cfg))
	grew, err := r.Grow()
	wantError(t, err, "only 1 of the 4 queues")
	if grew || len(r.Queues(1)) > 0 || r.Info().Features["queues"] != "1" {
		t.Errorf("it left a mark: %v", r.Info())
	}
	testutil.Check(t, rival.Close())
	testutil.Eventually(t, "the queues to be free", func() bool {
		grew, _ := r.Grow()
		return grew
	})
	r.wantFourQueuesServed()
}

func TestAQueueThatCannotSendHasNoSendRing(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 4)
	r.setQueues("rx 4 tx 1", 4)
	r.open(r.config(2), Options{}, "udp:9000")
	if r.SendRing(0) == nil || r.SendRing(1) != nil {
		t.Error("only the first tile should have a send ring")
	}
}

func TestAnUnreadableCounterIsReported(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, 1)
	r.open(r.config(1), Options{}, "udp:9000")
	notXDP := testutil.Must(unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(notXDP)
	testutil.Check(t, unix.Dup3(notXDP, r.sockets[0].FD(), unix.O_CLOEXEC))
	r.ringDrops()
	r.ringDrops()
	if len(r.events) != 1 || (<-r.events).Kind != backend.CounterUnreadable {
		t.Error("there was not one event of the right kind")
	}
}
