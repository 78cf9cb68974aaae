package afxdp

import (
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func outgoing(payload string) []byte {
	return testframe.Spec{
		Src: netip.MustParseAddrPort(testutil.HostIP4 + ":1"), Dst: netip.MustParseAddrPort(testutil.PeerIP4 + ":9000"),
		DstMAC: []byte{2, 0, 0, 0, 0, 1}, Payload: []byte(payload),
	}.Build()
}

func post(ring *sendring.Ring, frame []byte) {
	ring.Post(copy(ring.Next(), frame), sendring.NoOffload)
}

func reapAll(t *testing.T, ring *sendring.Ring) {
	testutil.Eventually(t, "completions", func() bool {
		ring.Reap()
		return ring.Done == ring.Posted
	})
}

func TestSend(t *testing.T) {
	inEachMode(t, 4, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(2), opts)
		var peer func() []string
		r.peer.Do(func() error { peer = listen(t, 9000); return nil })
		for round := range 6 {
			ring := r.SendRing(round % 2)
			var want, got []string
			for !ring.Full() {
				want = append(want, strconv.Itoa(round*1000+len(want)))
				post(ring, outgoing(want[len(want)-1]))
			}
			ring.Flush() // alone, it must send several of the kernel's batches
			testutil.Eventually(t, "the peer to get them", func() bool { got = append(got, peer()...); return len(got) >= sendSize })
			slices.Sort(want)
			if slices.Sort(got); !slices.Equal(got, want) {
				t.Fatalf("got %q", got)
			}
			reapAll(t, ring)
		}
		ring, frame := r.SendRing(0), outgoing("x")
		if n := testing.AllocsPerRun(99, func() { post(ring, frame); ring.Flush(); ring.Reap() }); n != 0 {
			t.Errorf("%v allocations a send", n)
		}
		reapAll(t, ring)

		r.peer.Sh("ip link set wire down")
		for range 70 {
			post(ring, frame)
		}
		ring.Flush()
		if reapAll(t, ring); ring.Sent != 3*sendSize+100 || ring.Failed != 70 {
			t.Errorf("%d sent and %d failed", ring.Sent, ring.Failed)
		}
	})
}

func TestRemovedInterface(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(1), opts, "udp:9000")
		testutil.Sh(t, "ip link set eth0 down && ip link set eth0 up && ip link delete eth0")
		testutil.Eventually(t, "the event", func() bool { return len(r.events) > 0 })
		ring := r.SendRing(0)
		post(ring, outgoing("x"))
		ring.Flush()
		reapAll(t, ring)
		r.drain(nil)
		testutil.Check(t, r.Close())
		if e := <-r.events; e.Kind != backend.DeviceLost || len(r.events) > 0 || ring.Failed != 1 {
			t.Errorf("got %v and %d more events; %d sends failed", e, len(r.events), ring.Failed)
		}
	})
}
