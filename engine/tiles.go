package engine

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/discover"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/internal/hw/sendring"
)

func (e *Engine) openTiles() error {
	if err := e.chooseCPUs(); err != nil {
		return err
	}
	if procs := runtime.GOMAXPROCS(0); procs <= e.cfg.Tiles {
		e.warn(fmt.Sprintf("GOMAXPROCS is %d for %d tiles, so busy tiles will take turns with other goroutines; set it higher", procs, e.cfg.Tiles))
	}
	spin := cmp.Or(e.cfg.Spin, 200*time.Microsecond)
	if e.cfg.AlwaysSpin {
		spin = math.MaxInt64
	} else if e.bypass == nil {
		spin = cmp.Or(e.cfg.Spin, 20*time.Microsecond) // each poll is a system call
	}
	for id := range e.cfg.Tiles {
		var kernel *socket.Sender
		if e.kernel != nil {
			kernel = e.kernel.Sender(id)
		}
		e.senders = append(e.senders, send.New(&e.own, kernel))
		cfg := loop.Config{ID: id, Sender: e.senders[id], CPU: loop.Unpinned, Spin: spin, InOrder: e.cfg.InOrder, Rules: &e.rules, Report: e.events.report}
		if len(e.info.CPUs) > 0 {
			cfg.CPU = e.info.CPUs[id]
		}
		t, err := loop.New(cfg)
		if err != nil {
			return err
		}
		e.resources.Push(t.Close)
		e.tiles = append(e.tiles, t)
		e.connect(id, e.bypass)()
	}
	return nil
}

// connect returns the command that moves a tile to a bypass device, or to none.
func (e *Engine) connect(id int, bypass backend.Device) func() {
	var own, companions []backend.Queue
	if e.kernel != nil {
		own = e.kernel.Queues(id)
	}
	var ring *sendring.Ring
	var routes send.Routes
	if bypass != nil {
		own, companions, ring = bypass.Queues(id), own, bypass.SendRing(id)
	}
	if ring != nil && e.router != nil {
		routes = e.router.NewCache()
	}
	return func() {
		e.tiles[id].SetQueues(own, companions)
		e.senders[id].SetRing(ring, routes)
	}
}

func (e *Engine) chooseCPUs() error {
	if e.info.CPUs = slices.Clone(e.cfg.CPUs); len(e.cfg.CPUs) > 0 {
		return affinity.Check(e.cfg.CPUs)
	}
	if e.bypass == nil {
		return nil
	}
	allowed, err := affinity.Allowed()
	if err != nil {
		return err
	}
	sysfs := e.system.Sysfs()
	_, nearList := discover.Locality(sysfs, e.bypass.Info().Netdev)
	near, _ := affinity.ParseList(nearList) // a virtual interface has none
	e.info.CPUs = affinity.Choose(e.cfg.Tiles, allowed, near, sysfs)
	if len(allowed) < e.cfg.Tiles {
		e.warn(fmt.Sprintf("%d tiles share %d CPUs; use fewer tiles", e.cfg.Tiles, len(allowed)))
	}
	return nil
}

func (e *Engine) startTiles() {
	for _, t := range e.tiles {
		if err := t.Start(); err != nil {
			e.warn(err.Error())
		}
	}
}

// onEachTile queues a command on every tile. The caller holds the lock and has
// seen that the tiles are not stopping, so the commands will run.
func (e *Engine) onEachTile(command func(id int, t *loop.Tile)) (done []<-chan struct{}) {
	for id, t := range e.tiles {
		done = append(done, t.Do(func() { command(id, t) }))
	}
	return done
}

// syncTiles runs a command on every tile and waits, unless they are stopping.
func (e *Engine) syncTiles(command func(id int, t *loop.Tile)) {
	var done []<-chan struct{}
	e.mu.Lock()
	if e.state < closing {
		done = e.onEachTile(command)
	}
	e.mu.Unlock()
	await(done)
}

func await(all []<-chan struct{}) {
	for _, done := range all {
		<-done
	}
}

// awaitSettling lets packets that were steered just before their rule was
// removed reach their queue.
func awaitSettling() { time.Sleep(time.Millisecond) }
