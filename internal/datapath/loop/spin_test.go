package loop

import (
	"testing"
	"time"
)

// spinsAmong returns how many of n gaps between packets begin with a spin.
func spinsAmong(s *spinner, n int, gap, spin time.Duration) (spins int) {
	for range n {
		if !s.shouldSleep(0, spin) {
			spins++
			s.shouldSleep(gap, spin)
		}
		s.worked()
	}
	return spins
}

func TestSpinsOnlyWhileThatPays(t *testing.T) {
	var s spinner
	if n := spinsAmong(&s, 320, time.Second, briefSpin); n > 14 {
		t.Errorf("%d spins in 320 long gaps", n)
	}
	if n := spinsAmong(&s, 320, time.Microsecond, briefSpin); n < 320-sleepsToRetry {
		t.Errorf("%d spins in 320 short gaps", n)
	}
	if n := spinsAmong(&s, 320, time.Second, time.Millisecond); n != 320 {
		t.Errorf("a long spin was made %d times in 320", n)
	}
}
