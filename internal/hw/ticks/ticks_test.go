package ticks

import (
	"testing"
	"time"
)

func TestBriefIsShorterThanASleep(t *testing.T) {
	start := Now()
	time.Sleep(2 * time.Millisecond)
	if passed := Now() - start; Brief() == 0 || passed < 20*Brief() {
		t.Errorf("%d ticks in 2 ms, and %d are brief", passed, Brief())
	}
}
