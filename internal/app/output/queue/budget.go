package queue

import (
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A queue may borrow assuredSize whatever the others hold, so that stalled
	// outputs cannot starve one that works.
	assuredSize = 2 << 20
	// trimInterval is how long borrowed memory must go unused to be given up.
	trimInterval = 10 * time.Second
)

// A budget bounds the bytes that several queues borrow. A nil one has no bound.
type budget struct {
	limit int64
	used  atomic.Int64
}

// defaultBudget is shared by the process's queues of the default size.
var defaultBudget = &budget{limit: 256 << 20}

func (b *budget) spent() bool { return b != nil && b.used.Load() >= b.limit }

func (b *budget) add(bytes int64) {
	if b != nil {
		b.used.Add(bytes)
	}
}

// A trimmer calls trim at intervals, for as long as that finds more to do.
type trimmer struct {
	trim      func() (more bool) // nil for none
	scheduled atomic.Bool

	mu      sync.Mutex
	timer   *time.Timer
	stopped bool
}

func (t *trimmer) schedule() {
	if t.trim == nil || t.scheduled.Load() || t.scheduled.Swap(true) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.stopped {
		t.timer = time.AfterFunc(trimInterval, t.run)
	}
}

func (t *trimmer) run() {
	t.mu.Lock()
	t.scheduled.Store(false)
	more := !t.stopped && t.trim()
	t.mu.Unlock()
	if more {
		t.schedule()
	}
}

func (t *trimmer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	if t.timer != nil {
		t.timer.Stop()
	}
}

var returningMemory atomic.Bool

// returnMemorySoon has one collection follow many queues' trims. Packets make no
// garbage, so the runtime would wait minutes for its next.
func returnMemorySoon() {
	if returningMemory.Swap(true) {
		return
	}
	time.AfterFunc(trimInterval, func() {
		returningMemory.Store(false)
		debug.FreeOSMemory()
	})
}
