package loop

import (
	"slices"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/send"
)

// A backlog is a queue that gives its packets a few at a time.
type backlog struct {
	noQueue
	waiting, size, perPoll int
}

func (q *backlog) Poll(*backend.Burst) int {
	n := min(q.waiting, q.perPoll)
	q.waiting -= n
	return n
}

func (q *backlog) Woken()                    {}
func (q *backlog) Fill() (waiting, size int) { return q.waiting, q.size }

func newTile(t *testing.T, cfg Config) *Tile {
	cfg.Sender = send.New(nil, nil)
	tile, err := New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { tile.Close() })
	return tile
}

func TestDrainEmptiesASlowQueueBesideAFloodedOne(t *testing.T) {
	const flood = 1 << 30
	flooded, slow := &backlog{waiting: flood, size: 256, perPoll: 64}, &backlog{waiting: 100, size: 100, perPoll: 1}
	tile := newTile(t, Config{})
	tile.SetQueues(0, []backend.Queue{flooded})
	tile.SetQueues(Sockets, []backend.Queue{slow})
	tile.Drain()
	if taken := flood - flooded.waiting; slow.waiting != 0 || taken != 101*64 {
		t.Errorf("left %d in the slow queue, and took %d from the flooded one", slow.waiting, taken)
	}
}

func TestOnlyShortBusyTurnsAreTimedTogether(t *testing.T) {
	for _, c := range []struct{ perPoll, turnsTimedAsOne int }{{0, 1}, {1, fewestTimed}, {fewestTimed / 2, 2}, {fewestTimed, 1}} {
		tile := newTile(t, Config{})
		tile.SetQueues(0, []backend.Queue{&backlog{waiting: 1000, perPoll: c.perPoll}})
		if tile.Step(); tile.watch.untimed != 0 {
			t.Errorf("the first turn of %d packets was not timed", c.perPoll)
		}
		turns := 1
		for tile.Step(); tile.watch.untimed != 0; tile.Step() {
			turns++
		}
		if turns != c.turnsTimedAsOne {
			t.Errorf("%d turns of %d packets were timed as one, want %d", turns, c.perPoll, c.turnsTimedAsOne)
		}
	}
}

func TestAStuckSendRingWakesTheTileLessAndLess(t *testing.T) {
	var s sleeper
	var got []time.Duration
	for _, finished := range []uint64{0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1} {
		got = append(got, s.nextRecheck(finished)/time.Microsecond)
	}
	if want := []time.Duration{100, 200, 400, 800, 1600, 3200, 6400, 10000, 10000, 100, 200}; !slices.Equal(got, want) {
		t.Errorf("slept for %d µs, want %d", got, want)
	}
}
