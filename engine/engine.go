// Package engine receives and sends UDP and GRE at high rates: on NVIDIA
// ConnectX cards through its own driver, elsewhere by AF_XDP or sockets.
//
// Open an [Engine], give it flows, and run it. Each flow has a rule that names
// its traffic and a handler for each tile. All other traffic stays with the kernel.
//
// Every packet steered to an engine is delivered once, or counted once in
// [Stats] under the reason why it was not.
package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/host/claim"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
)

type state int

const (
	opened state = iota
	running
	closing
	closed
)

// An Engine takes the traffic of its flows from one interface. Its methods are
// safe for concurrent use, from handlers too.
type Engine struct {
	engineSeam
	system    sys.Kernel
	cfg       Config
	devices   backend.Config
	tiles     []*loop.Tile
	rules     atomic.Pointer[classify.Table]
	senders   []*send.Sender // by tile
	own       atomic.Pointer[header.Own]
	events    *events
	resources undo.Stack

	// mu is never held while waiting for a tile, whose handler may want it.
	mu    sync.Mutex
	state state
	info  Info
	// bypass is nil on the socket back end, and while its device is lost.
	bypass      backend.Device
	withdrawing bool // bypass has failed, and the tiles are leaving it
	// kernel is the socket back end, or the sockets that accompany the others.
	// It is nil on a simulated card.
	kernel          *socket.Device
	router          *route.Router // for bypass, unless it is simulated
	scope           *backend.Scope
	carrier         bool
	linkIndex       int
	promiscuous     undo.Stack
	claims          *claim.Set
	flows           []*Flow
	flowIDs         [classify.MaxFlows]bool
	closedDrops     drop.Counts   // of devices that are no longer open
	closedTileDrops []drop.Counts // their part of that, by tile
	stalled         []bool

	stopping   chan struct{}
	supervised chan struct{}
	done       chan struct{} // does not wait for OnEvent, which may be waiting for it
	closeErr   error
}

type engineSeam = seam.InEngine

// Open chooses a back end and sets up its queues. It takes no traffic until a
// flow is added. The engine must be closed, by Close or by the end of Run.
func Open(cfg Config) (*Engine, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	e := &Engine{
		cfg: cfg, events: newEvents(), stalled: make([]bool, cfg.Tiles), closedTileDrops: make([]drop.Counts, cfg.Tiles),
		stopping: make(chan struct{}), supervised: make(chan struct{}), done: make(chan struct{}),
	}
	e.rules.Store(classify.New(nil))
	e.own.Store(new(header.Own))
	e.mu.Lock()
	err := e.open()
	if err != nil {
		e.state = closed
	}
	e.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, e.release())
	}
	seam.SetTiles(e, e.tiles)
	e.logChoice()
	go e.events.dispatch(cfg.Logger, cfg.OnEvent)
	go e.supervise()
	return e, nil
}

func (e *Engine) open() error {
	for _, step := range []func() error{e.openBackend, e.followInterface, e.openTiles} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// Start starts the tiles, which deliver packets until Close, and returns at
// once. An engine can be started only once, by Start or by Run.
func (e *Engine) Start() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.state == running {
		return errors.New("the engine is already running")
	} else if e.state != opened {
		return ErrClosed
	}
	e.state = running
	e.startTiles()
	return nil
}

// Run starts the engine, and closes it when ctx ends. It returns once the engine
// has closed, for that reason or by Close: with nil after a clean drain.
func (e *Engine) Run(ctx context.Context) error {
	if err := e.Start(); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
	case <-e.stopping:
	}
	return e.Close()
}

// Close gives the traffic back to the kernel, delivers what the queues hold, and
// frees everything but kept packets. If it was never started, what they hold is
// counted as dropped instead. Close may be repeated.
//
// It waits for handlers to return. So when a handler or Config.OnEvent calls it,
// it only begins, and returns nil.
func (e *Engine) Close() error {
	e.mu.Lock()
	if e.state == opened {
		for _, f := range e.flows {
			f.setSinks(false)
		}
		e.startTiles()
	}
	if e.state < closing {
		e.state = closing
		e.closeErr = e.steer(nil)
		close(e.stopping)
		go e.shutDown()
	}
	e.mu.Unlock()
	if e.onTile() || e.events.isCaller() {
		return nil
	}
	<-e.done
	<-e.events.done
	return e.closeErr
}

func (e *Engine) shutDown() {
	<-e.supervised
	awaitSettling()
	var stopped []<-chan struct{}
	for _, t := range e.tiles {
		stopped = append(stopped, t.Stop())
	}
	await(stopped)
	e.closeErr = errors.Join(e.closeErr, e.release())
	close(e.done)
	e.events.close()
}

func (e *Engine) release() error {
	err := e.resources.Run() // without the lock, which the link watcher takes
	e.mu.Lock()
	defer e.mu.Unlock()
	e.state = closed
	err = errors.Join(err, e.closeBypass(), e.promiscuous.Run())
	if e.kernel != nil {
		e.kernel.Retire(nil)
		e.kernel.Drops(&e.closedDrops)
		err = errors.Join(err, e.kernel.Close())
		e.kernel = nil
	}
	if e.claims != nil {
		e.claims.Retain(nil)
	}
	return err
}

func (e *Engine) closeBypass() error {
	d := e.bypass
	if d == nil {
		return nil
	}
	e.bypass, e.withdrawing = nil, false
	d.Drops(&e.closedDrops)
	for id := range e.closedTileDrops {
		addTileDrops(d, id, &e.closedTileDrops[id])
	}
	err := d.Close()
	if e.router != nil {
		err, e.router = errors.Join(err, e.router.Close()), nil
	}
	return err
}

func (e *Engine) onTile() bool { return slices.ContainsFunc(e.tiles, (*loop.Tile).IsCaller) }
