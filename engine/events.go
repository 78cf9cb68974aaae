package engine

import (
	"context"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host/affinity"
)

// An Event is something that happened to an engine.
type Event struct {
	Kind EventKind
	Time time.Time
	Tile int   // -1 if it concerns no one tile
	Err  error // the cause; nil for good news
	// Interface is empty if it concerns no one port.
	Interface string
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

	// SparesExhausted: a handler could not keep a packet, as Config.KeepLimit had been
	// reached. A tile reports at most one in ten seconds.
	SparesExhausted EventKind = "spares_exhausted"

	// SteeringStale: a device could not follow a change of addresses, queues or
	// rules. The engine tries again; until then new traffic comes through the kernel.
	SteeringStale EventKind = "steering_stale"
	// JoinFailed: a flow could not join its multicast group again after a change to
	// the host. The engine keeps trying.
	JoinFailed EventKind = "join_failed"

	// CounterUnreadable: a device does not tell its drops, so they lag until it does.
	CounterUnreadable EventKind = "counter_unreadable"

	// HostUnreadable: the host's links, addresses or routes could not be read. The
	// engine goes on with what it last read, and keeps trying.
	HostUnreadable EventKind = "host_unreadable"
	HostReadable   EventKind = "host_readable"
)

var eventLevels = map[EventKind]slog.Level{
	LinkDown: slog.LevelWarn, LinkUp: slog.LevelInfo,
	QueueFailed: slog.LevelError, QueueRecovered: slog.LevelInfo,
	DeviceLost: slog.LevelError, DeviceRestored: slog.LevelInfo,
	TileStalled: slog.LevelError, TileResumed: slog.LevelInfo,
	HandlerPanic: slog.LevelError, SteeringStale: slog.LevelWarn, JoinFailed: slog.LevelError,
	CounterUnreadable: slog.LevelWarn, HostUnreadable: slog.LevelWarn, HostReadable: slog.LevelInfo,
	SparesExhausted: slog.LevelWarn,
}

const eventBacklog = 256

// events carries reports from wherever they arise to the user, without ever
// blocking the reporter.
type events struct {
	queue  chan Event
	done   chan struct{}
	thread atomic.Int64

	mu     sync.Mutex
	counts map[EventKind]uint64
	closed bool
}

func newEvents() *events {
	return &events{queue: make(chan Event, eventBacklog), done: make(chan struct{}), counts: map[EventKind]uint64{}}
}

func (v *events) report(r backend.Event) {
	e := Event{Kind: EventKind(r.Kind), Time: time.Now(), Tile: r.Tile, Err: r.Err, Interface: r.Interface}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.closed {
		return
	}
	v.counts[e.Kind]++
	select {
	case v.queue <- e:
	default:
	}
}

func (v *events) snapshot() map[EventKind]uint64 {
	v.mu.Lock()
	defer v.mu.Unlock()
	counts := make(map[EventKind]uint64, len(eventLevels))
	for kind := range eventLevels {
		counts[kind] = v.counts[kind]
	}
	return counts
}

// dispatch locks its thread so that Close can tell when onEvent is its caller.
func (v *events) dispatch(log *slog.Logger, onEvent func(Event)) {
	defer close(v.done)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	v.thread.Store(affinity.ThreadID())
	defer v.thread.Store(0)
	for e := range v.queue {
		attrs := []slog.Attr{slog.String("event", string(e.Kind))}
		if e.Interface != "" {
			attrs = append(attrs, slog.String("interface", e.Interface))
		}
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

func (v *events) isCaller() bool { return v.thread.Load() == affinity.ThreadID() }

func (v *events) close() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closed = true
	close(v.queue)
}
