package engine

import (
	"context"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
)

// An Event is something that happened to an engine.
type Event struct {
	Kind EventKind
	Time time.Time
	Tile int   // -1 if it concerns no one tile
	Err  error // the cause; nil for good news
}

// An EventKind is a kind of event. Later releases may add more.
type EventKind string

// The kinds of event.
const (
	LinkDown EventKind = "link_down"
	LinkUp   EventKind = "link_up"

	// QueueFailed: the card stopped a tile's queue. The engine repairs it.
	QueueFailed    EventKind = "queue_failed"
	QueueRecovered EventKind = "queue_recovered"

	// DeviceLost: the card or interface failed or was removed. Until it is
	// restored, the flows get what reaches their kernel sockets.
	DeviceLost     EventKind = "device_lost"
	DeviceRestored EventKind = "device_restored"

	// TileStalled: a tile has not polled for three seconds.
	TileStalled EventKind = "tile_stalled"
	TileResumed EventKind = "tile_resumed"

	// HandlerPanic has the stack in its Err. A tile reports at most one a second.
	HandlerPanic EventKind = "handler_panic"

	// SteeringStale: the interface's addresses changed, and the device's rules
	// could not follow. Traffic to new addresses comes through the kernel.
	SteeringStale EventKind = "steering_stale"
)

var eventLevels = map[EventKind]slog.Level{
	LinkDown: slog.LevelWarn, LinkUp: slog.LevelInfo,
	QueueFailed: slog.LevelError, QueueRecovered: slog.LevelInfo,
	DeviceLost: slog.LevelError, DeviceRestored: slog.LevelInfo,
	TileStalled: slog.LevelError, TileResumed: slog.LevelInfo,
	HandlerPanic: slog.LevelError, SteeringStale: slog.LevelWarn,
}

const eventBacklog = 256

// events carries reports from wherever they arise to the user and to the
// supervisor, without ever blocking the reporter.
type events struct {
	queue   chan Event
	trouble chan struct{}
	done    chan struct{}
	thread  atomic.Int64

	mu          sync.Mutex
	counts      map[EventKind]uint64
	failedTiles map[int]bool
	deviceLost  bool
	closed      bool
}

func newEvents() *events {
	return &events{
		queue: make(chan Event, eventBacklog), trouble: make(chan struct{}, 1), done: make(chan struct{}),
		counts: map[EventKind]uint64{}, failedTiles: map[int]bool{},
	}
}

func (v *events) report(r backend.Event) {
	e := Event{Kind: EventKind(r.Kind), Time: time.Now(), Tile: r.Tile, Err: r.Err}
	v.mu.Lock()
	defer v.mu.Unlock()
	// One failure can show in several ways, and a lost device fails all its queues.
	if v.closed || e.Kind == QueueFailed && v.failedTiles[e.Tile] || (e.Kind == QueueFailed || e.Kind == DeviceLost) && v.deviceLost {
		return
	}
	switch e.Kind {
	case QueueFailed:
		v.failedTiles[e.Tile] = true
	case DeviceLost:
		v.deviceLost = true
	}
	v.counts[e.Kind]++
	select {
	case v.trouble <- struct{}{}:
	default:
	}
	select {
	case v.queue <- e:
	default:
	}
}

// troubles returns what is broken.
func (v *events) troubles() (deviceLost bool, failedTiles []int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for id := range v.failedTiles {
		failedTiles = append(failedTiles, id)
	}
	return v.deviceLost, failedTiles
}

// rearm lets the next failure of a tile, or with -1 of anything, be reported.
func (v *events) rearm(tile int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if delete(v.failedTiles, tile); tile < 0 {
		v.deviceLost = false
		clear(v.failedTiles)
	}
}

// dispatch locks its thread so that Close can tell when onEvent is its caller.
func (v *events) dispatch(log *slog.Logger, onEvent func(Event)) {
	defer close(v.done)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	v.thread.Store(int64(unix.Gettid()))
	defer v.thread.Store(0)
	for e := range v.queue {
		attrs := []slog.Attr{slog.String("event", string(e.Kind))}
		if e.Tile >= 0 {
			attrs = append(attrs, slog.Int("tile", e.Tile))
		}
		if e.Err != nil {
			attrs = append(attrs, slog.String("error", e.Err.Error()))
		}
		log.LogAttrs(context.Background(), eventLevels[e.Kind], "engine event", attrs...)
		if onEvent != nil {
			onEvent(e)
		}
	}
}

func (v *events) isCaller() bool { return v.thread.Load() == int64(unix.Gettid()) }

func (v *events) close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closed = true
	close(v.queue)
}
