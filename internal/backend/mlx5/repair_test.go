package mlx5_test

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

type failure struct {
	cause func(*softnic.Card, int)
	event string
}

var (
	failReceive    = failure{(*softnic.Card).FailReceiveQueue, "stopped the receive queue"}
	failSend       = failure{(*softnic.Card).FailSendQueue, "stopped the send queue"}
	overrunReceive = failure{(*softnic.Card).OverrunCQ, "receive completion queue overran"}
	overrunSend    = failure{(*softnic.Card).OverrunSendCQ, "send completion queue overran"}
	failures       = []failure{failReceive, failSend, overrunReceive, overrunSend}
)

func (r *rig) cause(f failure, tile int) {
	r.t.Helper()
	f.cause(r.card, tile)
	r.expectEvent(backend.QueueFailed, tile, f.event)
}

// repair returns what came out of the queue between Halt and Restart.
func (r *rig) repair(tile int) (drained []string, err error) {
	if err := r.Halt(tile); err != nil {
		return nil, err
	}
	for r.poll(tile) > 0 {
		for _, d := range r.burst.Descs[:r.burst.N] {
			drained = append(drained, string(d.Payload()))
		}
		r.Queues(tile)[0].Recycle()
	}
	return drained, r.Restart(tile)
}

func (r *rig) breakAndRepair(f failure, tile int) {
	r.t.Helper()
	r.cause(f, tile)
	_, err := r.repair(tile)
	testutil.Check(r.t, err)
}

func (r *rig) send(n int) {
	for range n {
		post(r.SendRing(0), outgoing{posted: datagram("out")})
	}
	r.SendRing(0).Flush()
}

func TestRepairsLoseNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		var onWire atomic.Uint64
		cfg := softnic.Config{DEVX: true, BlockSizes: []int{150, 5}, Transmit: func([]byte) { onWire.Add(1) }}
		r := open(t, newCard(t, cfg), 1, opts, "udp:9000", "gre/udp:9000")
		out, rules := r.SendRing(0), r.card.Rules()
		for round, f := range slices.Repeat(failures, 3) {
			release := r.keep(900)
			var waiting []string
			for n := range 140 + round {
				waiting = append(waiting, string(payloadOf(n, 30*round)))
				r.receive(datagram(waiting[n]), softnic.Queued)
			}
			r.send(5)
			reapAll(t, out)
			r.card.HoldSends(true)
			r.send(3)
			r.cause(f, 0)
			drained, err := r.repair(0)
			testutil.Check(t, err)
			r.card.HoldSends(false)
			if len(drained) > len(waiting) || !slices.Equal(drained, waiting[:len(drained)]) {
				t.Fatalf("%s: drained %d packets, not all of them right", f.event, len(drained))
			}
			r.expect(waiting[len(drained):])

			for range 2 {
				r.expect(r.fill(round, 500, 2))
			}
			r.expectDrops(uint64(4*round+4), uint64(4*round+4))
			reapAll(t, out)
			r.send(sendSize)
			reapAll(t, out)
			failed := uint64(3 * ((round + 1) / 2)) // those held back, when a send queue broke
			if out.Sent != onWire.Load() || out.Failed != failed || out.Sent+failed != uint64(out.Posted) || r.card.Rules() != rules {
				t.Fatalf("%s: %d sent and %d failed of %d; %d on the wire; %d rules", f.event, out.Sent, out.Failed, out.Posted, onWire.Load(), r.card.Rules())
			}
			release()
		}
	})
}

func TestARepairedQueueStillWakesItsTile(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	q := r.Queues(0)[0]
	for _, f := range []failure{failReceive, overrunReceive, overrunReceive, failReceive} {
		for _, unread := range []bool{false, true} {
			if q.Arm(); unread {
				r.receive(datagram("x"), softnic.Queued)
			}
			r.breakAndRepair(f, 0)
			for range 2 {
				fd := q.Arm()
				if r.receive(datagram("x"), softnic.Queued); !readable(t, fd, time.Minute) {
					t.Fatalf("%s: no event", f.event)
				}
				q.Woken()
				r.drain()
			}
		}
	}
}

// A card reports an overrun twice, in either order: for the queue and for its CQ.
func TestAnOverrunHeardOfDuringAResetIsNotForgotten(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.cause(failReceive, 0)
	testutil.Check(t, r.Halt(0))
	r.cause(overrunReceive, 0)
	testutil.Check(t, r.Restart(0))
	_, err := r.repair(0)
	testutil.Check(t, err)
	r.receive(datagram("x"), softnic.Queued)
	r.expect([]string{"x"})
}

// The card itself objects to a rule that would deliver twice.
func TestARebuildLeavesOtherTilesAlone(t *testing.T) {
	var toKernel atomic.Uint64
	r := start(t, softnic.Config{DEVX: true, ToKernel: func([]byte) { toKernel.Add(1) }}, 2, "udp:9000", "udp:239.1.2.3:9001", "gre")
	frames, stop, done := [][]byte{r.frameFor(0), r.frameFor(1)}, make(chan struct{}), make(chan uint64)
	go func() {
		for n := uint64(0); ; n++ {
			select {
			case <-stop:
				done <- n
				return
			default:
				r.card.Receive(frames[n%2])
			}
		}
	}()
	delivered := 0
	for range 10 {
		r.cause(overrunReceive, 1)
		drained, err := r.repair(1)
		testutil.Check(t, err)
		delivered += len(drained)
		if r.poll(0) > 0 {
			delivered += r.burst.N
			r.Queues(0)[0].Recycle()
		}
	}
	close(stop)
	offered := <-done
	if delivered += len(r.drain()); uint64(delivered)+r.outOfBuffer() != offered || toKernel.Load() != 0 || r.drops != (drop.Counts{}) {
		t.Errorf("of %d: %d delivered, %d dropped, %d to the kernel", offered, delivered, r.outOfBuffer(), toKernel.Load())
	}
	r.receive(spec{Dst: netip.MustParseAddrPort("239.1.2.3:9001"), DstMAC: []byte{1, 0, 0x5e, 1, 2, 3}, Payload: []byte("group")}.Build(), softnic.Queued)
	r.expect([]string{"group"})
}

func TestARebuildKeepsOtherProcessesOff(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.breakAndRepair(overrunReceive, 0)
	wantError(t, open(t, r.card, 1, mlx5.Options{}).steer("udp:9000"), host.ErrInUse, "")
	r.card.TakeFaults()
}

// A repair either works or says that it did not. Either way the tile can go on
// using its queues until Close, which leaves nothing behind.
func TestEachCallOfARepairFailsInTurn(t *testing.T) {
	testutil.NoLeaks(t)
	for _, f := range failures {
		life := func(failing int) (calls int, repairErr error) {
			card := softnic.New(softnic.Config{DEVX: true})
			r, err := tryOpen(t, card, 1, allFeatures)
			testutil.Check(t, err)
			testutil.Check(t, r.steer("udp:9000", "udp:239.1.2.3:9001"))
			release := r.keep(100)
			r.cause(f, 0)
			before := card.Calls()
			if failing > 0 {
				card.FailCall(before+failing, unix.ENOSPC)
			}
			_, repairErr = r.repair(0)
			calls = card.Calls() - before
			if r.send(2); repairErr == nil {
				r.expect(r.fill(0, 1000, 3))
				if reapAll(t, r.SendRing(0)); r.SendRing(0).Sent != 2 || r.outOfBuffer() != 3 {
					t.Errorf("%s, call %d: %d sent and %d drops", f.event, failing, r.SendRing(0).Sent, r.outOfBuffer())
				}
			} else {
				card.Receive(datagram("x"))
				r.Queues(0)[0].Arm()
				r.drain()
				r.SendRing(0).Reap()
			}
			closeErr := r.Close()
			release()
			if err := card.Close(); err != nil || card.Rules() != 0 || closeErr != nil && repairErr == nil {
				t.Errorf("%s, call %d (%v): %v; closing: %v", f.event, failing, repairErr, err, closeErr)
			}
			return calls, repairErr
		}
		calls, err := life(0)
		testutil.Check(t, err)
		reported := 0
		for n := 1; n <= calls; n++ {
			if _, err := life(n); err != nil {
				reported++
			}
		}
		if reported == 0 {
			t.Errorf("%s: none of %d failures was reported", f.event, calls)
		}
	}
}

func TestRulesChangeBetweenHaltAndRestart(t *testing.T) {
	for _, f := range failures {
		r := start(t, softnic.Config{}, 1, "udp:1", "udp:2")
		r.cause(f, 0)
		testutil.Check(t, r.Halt(0))
		testutil.Check(t, r.steer("udp:2", "udp:3"))
		testutil.Check(t, r.Restart(0))
		if r.takes(1) || !r.takes(2) || !r.takes(3) {
			t.Errorf("%s: the change was lost", f.event)
		}
		testutil.Check(t, r.steer())
		if n := r.card.Rules(); n != 0 {
			t.Errorf("%s: %d rules are left", f.event, n)
		}
	}
}

func TestRestartCountsWhatWasNotPolled(t *testing.T) {
	inEachMode(t, func(t *testing.T, opts mlx5.Options) {
		r := open(t, newCard(t, softnic.Config{}), 1, opts, "udp:9000")
		for round, f := range []failure{failReceive, overrunReceive} {
			for range 100 {
				r.receive(datagram("old"), softnic.Queued)
			}
			r.cause(f, 0)
			testutil.Check(t, r.Halt(0))
			testutil.Check(t, r.Restart(0))
			r.receive(datagram("new"), softnic.Queued)
			r.expect([]string{"new"})
			var total drop.Counts
			r.Drops(&total)
			if total[drop.ReceiveError] != uint64(100*(round+1)) {
				t.Errorf("%s: drops %v", f.event, total.Named())
			}
		}
	})
}

func TestAHealthyTileIsLeftAlone(t *testing.T) {
	r := start(t, softnic.Config{}, 1, "udp:9000")
	r.receive(datagram("x"), softnic.Queued)
	calls := r.card.Calls()
	testutil.Check(t, r.Halt(0))
	testutil.Check(t, r.Restart(0))
	r.expect([]string{"x"})
	if r.card.Calls() != calls {
		t.Error("it sent commands")
	}
}
