package ring

import (
	"testing"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// A fault at the first store shows whether the second had been made before it.
func TestCompletionsAreFreedBeforeEntriesAreReposted(t *testing.T) {
	q, b := handRX(t, 8, nil)
	receive(q, 0, completion(60, false))
	q.Poll(b)
	defer func() {
		if posted := be32(*q.WQ.record(recordReceive)); recover() == nil || posted != 8 {
			t.Errorf("%d entries were posted while a completion was still held", posted)
		}
	}()
	q.CQ.Record = 0
	q.Recycle()
}

func TestFramesAreRepostedOnlyByRecycle(t *testing.T) {
	q, b := handRX(t, 8, nil)
	receive(q, 0, completion(60, false))
	if q.Poll(b); b.N != 1 || be32(*q.WQ.record(recordReceive)) != 8 {
		t.Errorf("%d entries are posted while the burst has %d", be32(*q.WQ.record(recordReceive)), b.N)
	}
}

func TestAFrameMayFillItsRoom(t *testing.T) {
	q, b := handRX(t, 8, nil)
	for i, size := range []uint32{testRoom, testRoom + 1} {
		receive(q, uint32(i), cqe{opOwn: cqeReceived << 4, byteCnt: be32(size)}) // unverified, so for the slow path
	}
	if q.Poll(b); b.N != 1 || *b.Drops != (drop.Counts{drop.ReceiveError: 1}) {
		t.Errorf("took %d, dropped %v", b.N, b.Drops.Named())
	}
}

func TestACompletionOutOfTurnFailsTheQueue(t *testing.T) {
	for _, burst := range []uint32{1, 2, 5} {
		var failures []error
		q, b := handRX(t, 8, func(err error) { failures = append(failures, err) })
		for n := range burst {
			e := completion(60, false)
			e.wqeCounter = be16(uint16(n + 1))
			write(q.CQ, n, e)
		}
		taken := q.Poll(b)
		if taken != int(burst) || b.N != 0 || *b.Drops != (drop.Counts{drop.ReceiveError: uint64(burst)}) || len(failures) != 1 {
			t.Errorf("of %d, took %d and delivered %d; drops %v; failures %v", burst, taken, b.N, b.Drops.Named(), failures)
		}
	}
}

// A backlog's bursts are taken without a first look at every owner byte.
func TestABacklogStopsAtTheFirstOddCompletion(t *testing.T) {
	const size, odd = 4 * backend.BurstSize, backend.BurstSize + 20
	for name, c := range map[string]struct {
		change             func(*cqe)
		delivered, dropped int
	}{
		"none":       {func(*cqe) {}, size, 0},
		"unwritten":  {func(e *cqe) { e.opOwn = cqeInvalid << 4 }, odd, 0},
		"a lap old":  {func(e *cqe) { e.opOwn ^= 1 }, odd, 0},
		"failed":     {func(e *cqe) { *e = cqe{opOwn: cqeReceiveError << 4} }, size - 1, 1},
		"unverified": {func(e *cqe) { e.valid = 0 }, size, 0},
	} {
		q, b := handRX(t, size, nil)
		for n := range uint32(size) {
			receive(q, n, completion(60, false))
		}
		c.change(mem.At[cqe](q.CQ.addr(odd)))
		delivered := 0
		for ; q.Poll(b) > 0; b.N = 0 {
			for _, d := range b.Descs[:b.N] {
				if c.dropped == 0 && d.Frame != q.frames[delivered] {
					t.Fatalf("%s: packet %d is in another's frame", name, delivered)
				}
				delivered++
			}
			q.Recycle()
		}
		if delivered != c.delivered || *b.Drops != (drop.Counts{drop.ReceiveError: uint64(c.dropped)}) {
			t.Errorf("%s: delivered %d, and dropped %v", name, delivered, b.Drops.Named())
		}
	}
}
