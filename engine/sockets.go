package engine

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/seam"
)

// sockets are the kernel sockets of all of an engine's flows. They are the socket
// back end, and beside a bypass they bring fragments and local traffic.
type sockets struct {
	*socket.Device
	features map[string]string
	drops    dropMeter
}

func (e *Engine) openSockets(cfg backend.Config) error {
	opts := socket.Options{
		Interfaces:    e.cfg.interfaces(),
		Rules:         map[string]*atomic.Pointer[classify.Table]{},
		Companion:     e.anyBypass(),
		Spread:        len(e.devices) == 0,
		ReceiveBuffer: e.cfg.ReceiveBuffer,
		GRO:           e.cfg.GRO,
	}
	for _, d := range e.devices {
		opts.Rules[d.name] = e.rules.ofPort(d.port)
		opts.Spread = opts.Spread || d.backend == Socket
	}
	opened, err := e.platform.openSockets(cfg, opts)
	if err != nil {
		return fmt.Errorf("socket: %w", err)
	}
	if opened != nil {
		e.sockets = &sockets{Device: opened, features: opened.Info().Features}
		e.sockets.drops.read = e.sockets.readDrops
		seam.PartsOf(e).Sockets = opened
		e.noteSocketWarnings()
	}
	return nil
}

func (e *Engine) anyBypass() bool {
	return slices.ContainsFunc(e.devices, func(d *device) bool { return d.backend != Socket })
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
