package probe

import (
	"context"
	"sync"
	"time"
)

const (
	interval = time.Second
	// confirmations is how many checks in a row change a verdict. The very first
	// check stands alone.
	confirmations = 2
)

// A Registry checks each target once, for all who ask. So an output that replaces
// another knows at once who is dead. The zero value is ready to use.
type Registry struct {
	mu      sync.Mutex // held while followers are notified
	watches map[Target]*watch
}

type watch struct {
	followers map[*follower]bool
	stop      context.CancelFunc
	checked   bool
	verdict   error // nil for a live target
	doubts    int   // checks in a row that differed from the verdict
}

type follower struct{ notify func(error) }

// Follow calls notify with the first verdict and with each change: nil if the
// target is alive, or else why not. It is not called once cancel has returned.
func (r *Registry) Follow(t Target, notify func(error)) (cancel func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := r.watches[t]
	if w == nil {
		w = r.start(t)
	}
	f := &follower{notify}
	w.followers[f] = true
	if w.checked {
		notify(w.verdict)
	}
	return sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(w.followers, f)
		if len(w.followers) == 0 {
			w.stop()
			delete(r.watches, t)
		}
	})
}

func (r *Registry) start(t Target) *watch {
	ctx, stop := context.WithCancel(context.Background())
	w := &watch{followers: map[*follower]bool{}, stop: stop}
	if r.watches == nil {
		r.watches = map[Target]*watch{}
	}
	r.watches[t] = w
	go func() {
		tick := time.NewTicker(interval)
		defer tick.Stop()
		for {
			result := t.check(ctx)
			r.mu.Lock()
			w.record(result)
			r.mu.Unlock()
			select {
			case <-ctx.Done():
				return
			case <-tick.C:
			}
		}
	}()
	return w
}

func (w *watch) record(result error) {
	if w.checked {
		if (result == nil) == (w.verdict == nil) {
			w.doubts = 0
			return
		}
		w.doubts++
		if w.doubts < confirmations {
			return
		}
	}
	w.checked = true
	w.verdict = result
	w.doubts = 0
	for f := range w.followers {
		f.notify(result)
	}
}
