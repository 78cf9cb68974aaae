package deliver

import (
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
)

const (
	deliveryStopped = "delivery_stopped"
	deliveryResumed = "delivery_resumed"
	nameMoved       = "name_moved"
)

// Events lists what an output of this package passes to Env.Event.
var Events = []string{deliveryStopped, deliveryResumed, nameMoved}

const (
	// A failure that lasts is logged again at this interval, with its latest cause.
	reminderInterval = 30 * time.Second
	// A receiver that comes and goes is logged no more often than this.
	minLogInterval = time.Second
)

// health logs and counts when delivery stops and resumes.
type health struct {
	env kind.Env

	mu       sync.Mutex
	failing  bool
	logged   bool // the present failure
	loggedAt time.Time
}

func (h *health) fail(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.failing {
		h.failing = true
		h.env.Event(deliveryStopped)
	}
	interval := minLogInterval
	if h.logged {
		interval = reminderInterval
	}
	if time.Since(h.loggedAt) >= interval {
		h.logged = true
		h.loggedAt = time.Now()
		h.env.Log.Error("the output cannot deliver; packets wait in its queue while it tries again", zap.Error(cause))
	}
}

// failIfWorking is for a cause that says less than any other.
func (h *health) failIfWorking(cause error) {
	h.mu.Lock()
	logged := h.logged
	h.mu.Unlock()
	if !logged {
		h.fail(cause)
	}
}

func (h *health) succeed() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.failing {
		h.env.Event(deliveryResumed)
	}
	if h.logged {
		h.env.Log.Info("the output delivers again")
	}
	h.failing = false
	h.logged = false
}
