package queue

import (
	"sync"
	"time"

	"go.uber.org/zap"
)

// recoveryTime is how long an output must lose nothing to be reported as working.
const recoveryTime = 30 * time.Second

// A lossLog logs when losses begin and end, but not each time if they come and go.
type lossLog struct {
	log *zap.Logger

	mu       sync.Mutex
	first    error
	lastLoss time.Time
	failing  bool
}

// report takes a loss, or nil after a success.
func (l *lossLog) report(loss error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case loss != nil:
		if l.first == nil {
			l.first = loss
		}
		l.lastLoss = time.Now()
		if !l.failing {
			l.failing = true
			l.log.Error("the output is losing packets", zap.Error(loss))
		}
	case l.failing && time.Since(l.lastLoss) > recoveryTime:
		l.failing = false
		l.log.Info("the output works again")
	}
}

// reportAlone is for a caller who reports no successes, so a long pause ends a run of losses.
func (l *lossLog) reportAlone(loss error) {
	l.mu.Lock()
	l.failing = l.failing && time.Since(l.lastLoss) <= recoveryTime
	l.mu.Unlock()
	l.report(loss)
}

func (l *lossLog) firstLoss() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.first
}
