package gen

import (
	"math/big"
	"math/rand/v2"
	"testing"
	"time"
)

var alone = share{0, 1, 1}

func TestSharesCoverARun(t *testing.T) {
	for tiles := uint64(1); tiles <= 5; tiles++ {
		for flows := tiles; flows <= 12; flows++ {
			made := make([]uint64, tiles)
			for n := range uint64(100) {
				s := share{n % flows % tiles, tiles, flows}
				if s.of(n) != made[s.tile] || s.place(made[s.tile]) != n {
					t.Fatalf("%+v: of(%d) = %d, place(%d) = %d", s, n, s.of(n), made[s.tile], s.place(made[s.tile]))
				}
				made[s.tile]++
			}
		}
	}
}

// exactlyDue is what a pacer should have allowed, in arithmetic that cannot overflow.
func exactlyDue(elapsed time.Duration, rate uint64) uint64 {
	n := new(big.Int).Mul(big.NewInt(int64(elapsed)), new(big.Int).SetUint64(rate))
	return n.Div(n, big.NewInt(1e9)).Uint64() + 1
}

func TestPacerHasNoBurstAndNoDrift(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, rate := range []uint64{1, 3, 999, 150_000, 14_880_952, 148_809_523, MaxRate} {
		for _, made := range []uint64{0, 1<<32 - 100, 5_400_000_000} {
			const start = time.Hour
			p := pacer{alone, rate, start}
			now := start + timeOf(made, rate)
			if n, _ := p.due(now, made); n != 1 {
				t.Fatalf("rate %d: %d packets are due at once after %d", rate, n, made)
			}
			for range 2000 {
				n, wait := p.due(now, made)
				if made += n; made != exactlyDue(now-start, rate) {
					t.Fatalf("rate %d: %d packets after %v, want %d", rate, made, now-start, exactlyDue(now-start, rate))
				}
				if n == 0 && (exactlyDue(now+wait-start, rate) == made || exactlyDue(now+wait-1-start, rate) != made) {
					t.Fatalf("rate %d: a wait of %v does not end when packet %d is due", rate, wait, made)
				}
				now += wait + time.Duration(random.Int64N(1<<random.IntN(24))) // every wake-up is late
			}
		}
	}
}

func TestTilesTakeTurns(t *testing.T) {
	for tile := range uint64(4) {
		p := pacer{share{tile, 4, 4}, 1, 0}
		if n, wait := p.due(0, 0); wait != time.Duration(tile)*time.Second || (n == 1) != (tile == 0) {
			t.Errorf("tile %d starts with %d packets and a wait of %v", tile, n, wait)
		}
	}
}

func TestALongPauseIsWrittenOff(t *testing.T) {
	p := pacer{alone, 1000, 0}
	if n, _ := p.due(time.Minute, 0); n != 251 {
		t.Errorf("%d packets are due after a minute's pause, want a quarter of a second's", n)
	}
	if n, wait := p.due(time.Minute, 251); n != 0 || wait != time.Millisecond {
		t.Errorf("then %d are due, after %v", n, wait)
	}
}

func TestPlanLimits(t *testing.T) {
	for plan, want := range map[Plan]uint64{
		{Rate: 1, Duration: 10 * time.Second}:            10,
		{Rate: 1, Duration: 1500 * time.Millisecond}:     2,
		{Rate: 150_000, Duration: 2 * time.Second}:       300_000,
		{Rate: 150_000, Duration: time.Second, Count: 7}: 7,
		{Rate: 100e6, Duration: 1000 * time.Hour}:        360e12,
	} {
		if got, _ := plan.limits(); got != want {
			t.Errorf("%+v allows %d packets, want %d", plan, got, want)
		}
	}
}
