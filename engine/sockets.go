package engine

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/seam"
)

// sockets are the kernel sockets of all of an engine's flows. They are the socket
// back end, and beside a bypass they bring fragments and local traffic.
type sockets struct {
	backend.Sockets
	features    map[string]string
	drops       dropMeter
	hasMetadata bool
}

func (e *Engine) openSockets(cfg backend.Config) error {
	opts := backend.SocketOptions{
		Interfaces:    e.cfg.interfaces(),
		Rules:         map[string]*atomic.Pointer[classify.Table]{},
		Companion:     e.anyBypass(),
		Spread:        len(e.devices) == 0,
		ReceiveBuffer: e.cfg.ReceiveBuffer,
		GRO:           e.cfg.GRO,
	}
	for _, d := range e.devices {
		opts.Rules[d.name] = e.rules.ofPort(d.port)
		opts.Spread = opts.Spread || !d.backend.bypasses()
	}
	opened, err := e.platform.openSockets(cfg, opts)
	if err != nil {
		return fmt.Errorf("%s: %w", e.socketBackend(), err)
	}
	if opened != nil {
		e.sockets = &sockets{Sockets: opened, features: opened.Info().Features}
		_, e.sockets.hasMetadata = opened.(backend.MetadataSockets)
		e.sockets.drops.read = e.sockets.readDrops
		seam.PartsOf(e).Sockets = opened
		e.noteSocketWarnings()
	}
	return nil
}

// AskForMetadata gives the packets that sockets deliver from now on their own
// arrival time, TTL, DSCP, ECN and interface. The socket back end otherwise leaves
// those out, since they cost four control messages a packet. On AF_XDP it adds
// each packet's own arrival time. The other back ends need no asking, and the
// portable one returns [errors.ErrUnsupported].
func (e *Engine) AskForMetadata() error {
	for _, d := range e.devices {
		d.askForStamps()
	}
	if e.sockets == nil {
		return nil
	}
	sockets, ok := e.sockets.Sockets.(backend.MetadataSockets)
	if !ok {
		return fmt.Errorf("the portable back end tells only a packet's addresses: %w", errors.ErrUnsupported)
	}
	return sockets.AskForMetadata()
}

func (d *device) askForStamps() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.wantsStamps = true
	if d.bypass != nil {
		d.applyStamps()
		d.noteInfo()
	}
}

// applyStamps passes on a request for arrival times. The caller holds mu, and there is a bypass.
func (d *device) applyStamps() {
	if stamper, ok := d.bypass.Device.(backend.Stamper); ok && d.wantsStamps {
		stamper.StampArrivals()
	}
}

// socketBackend returns the back end of an engine or a port that has only sockets.
func (e *Engine) socketBackend() Backend {
	if b, _ := e.platform.backend(e.cfg.Backend); b == Portable {
		return Portable
	}
	return Socket
}

func (e *Engine) anyBypass() bool {
	return slices.ContainsFunc(e.devices, func(d *device) bool { return d.backend.bypasses() })
}

func (e *Engine) noteSocketWarnings() {
	if e.sockets != nil {
		e.warnings.add(e.sockets.Info().Warnings...)
	}
}

func (s *sockets) readDrops() {
	var r dropReading
	s.Drops(&r.total)
	s.drops.record(r)
}

func (s *sockets) close() error {
	s.drops.finish()
	err := s.Close()
	s.readDrops() // which now include what the sockets held
	return err
}
