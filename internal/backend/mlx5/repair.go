package mlx5

import (
	"errors"
	"sync/atomic"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/drop"

	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
)

// A repairKind is what a queue needs.
type repairKind uint8

const (
	noRepair repairKind = iota
	reset               // the queue failed
	rebuild             // its completion queue overran, and cannot be reset
)

// A queueHealth is set by whoever hears of a failure, and cleared by Restart.
type queueHealth struct{ failed, overran atomic.Bool }

func (h *queueHealth) needs() repairKind {
	switch {
	case h.overran.Load():
		return rebuild
	case h.failed.Load():
		return reset
	}
	return noRepair
}

// repaired forgets the other reports of the same failure; a new failure shows
// again in the completions. An overrun does not, so one that is reported during
// a reset is kept for the next repair.
func (h *queueHealth) repaired(kind repairKind) {
	if kind == rebuild {
		h.overran.Store(false)
	}
	if kind != noRepair {
		h.failed.Store(false)
	}
}

// Halt implements [backend.Repairer]. It stops a tile's failed receive queue,
// whose last packets the tile can then poll. After an error the device must be closed.
func (d *Device) Halt(tile int) error {
	for _, t := range d.queuesOf(tile) {
		if err := t.halt(); err != nil {
			return err
		}
	}
	return nil
}

func (t *tileQueues) halt() error {
	kind := t.health[t.id][receiving].needs()
	if kind == noRepair || t.halted != noRepair {
		return nil
	}
	// The kernel must be told the queue's present state, and either is possible.
	if kind == reset && t.verbs.ModifyWQ(t.receiver.Queue, uverbs.WQError, uverbs.WQReset) != nil {
		if err := t.verbs.ModifyWQ(t.receiver.Queue, uverbs.WQReady, uverbs.WQReset); err != nil {
			return withFix(err)
		}
	}
	t.rx.Halt()
	t.halted = kind
	return nil
}

// Restart implements [backend.Repairer]. It starts the receive queue that Halt
// stopped, and repairs a failed send queue. Packets that the tile has not polled
// are counted as receive errors. After an error the device must be closed.
func (d *Device) Restart(tile int) error {
	for _, t := range d.queuesOf(tile) {
		if err := t.restart(); err != nil {
			return err
		}
	}
	return nil
}

func (t *tileQueues) restart() error {
	var rxErr, txErr error
	switch t.halted {
	case reset:
		rxErr = t.resetRX()
	case rebuild:
		rxErr = t.rebuildRX()
	}
	t.health[t.id][receiving].repaired(t.halted)
	t.halted = noRepair

	kind := t.health[t.id][sending].needs()
	switch kind {
	case reset:
		txErr = t.resetTX()
	case rebuild:
		txErr = t.rebuildTX()
	}
	t.health[t.id][sending].repaired(kind)
	return withFix(errors.Join(rxErr, txErr))
}

// discard takes a burst of completions from a halted queue. Usually they are
// only the flushed entries, which stand for no packet.
func (t *tileQueues) discard() {
	var noRules atomic.Pointer[classify.Table]
	noRules.Store(classify.New(nil))
	if n := t.rx.Poll(&backend.Burst{Rules: &noRules, Drops: new(drop.Counts)}); n > 0 {
		t.discarded += uint64(n)
		t.rx.Recycle()
	}
}

func (t *tileQueues) resetRX() error {
	t.rx.Stop(t.discard)
	if err := t.startWQ(); err != nil {
		return err
	}
	t.rx.Restart(t.receiver.memory, t.receiver.cq)
	return nil
}

// rebuildRX posts the frames last, when the old queue can no longer write to them.
func (t *tileQueues) rebuildRX() (err error) {
	t.rx.Drain(t.discard)
	old := t.receiver
	t.receiver, err = t.newReceiver()
	if err == nil {
		err = t.startWQ()
	}
	if err == nil {
		err = t.rebuildRSS()
	}
	if err != nil { // the tile still polls the old one, until Close frees both
		t.receiver.inherit(&old)
		return err
	}
	err = t.closeQueue(&old)
	t.rx.Restart(t.receiver.memory, t.receiver.cq)
	return err
}

func (t *tileQueues) resetTX() error {
	if err := t.verbs.ResetQP(t.sender.Queue); err != nil {
		return err
	}
	t.tx.Stop()
	return t.startSender()
}

func (t *tileQueues) rebuildTX() error {
	if err := t.verbs.ResetQP(t.sender.Queue); err != nil {
		return err
	}
	t.tx.Stop()
	old := t.sender
	t.sender = workQueue{}
	if err := t.openSender(); err != nil {
		t.sender.inherit(&old)
		return err
	}
	return t.closeQueue(&old)
}

// inherit makes p's closing close old as well.
func (p *workQueue) inherit(old *workQueue) {
	p.objects = append(old.objects, p.objects...)
	p.mappings = append(old.mappings, p.mappings...)
}
