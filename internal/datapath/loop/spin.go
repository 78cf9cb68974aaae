package loop

import "time"

// A spin up to briefSpin is there to save the CPU time of a sleep, so it is given up
// while it saves none. A longer one is there for latency, and is always made.
const (
	briefSpin     = 20 * time.Microsecond
	vainSpins     = 4  // in a row, before spinning stops
	sleepsToRetry = 32 // between trials after that
)

// A spinner decides how long an idle tile polls before it sleeps.
type spinner struct {
	sleeps   uint // since a spin last found packets
	spinning bool // the last turn was idle, and no sleep followed
}

func (s *spinner) worked() {
	if s.spinning {
		*s = spinner{}
	}
}

// shouldSleep is for a turn that found nothing.
func (s *spinner) shouldSleep(idle, spin time.Duration) bool {
	givenUp := spin <= briefSpin && s.sleeps >= vainSpins && s.sleeps%sleepsToRetry != 0
	s.spinning = idle < spin && !givenUp
	if !s.spinning {
		s.sleeps++
	}
	return !s.spinning
}
