package mlx5

import (
	"errors"

	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
)

// Repair implements [backend.Repairer]. A failed queue is reset; one whose
// completion queue overran is built anew. After an error the device must be closed.
func (d *Device) Repair(tile int, drain func()) error {
	t, troubles := d.tiles[tile], &d.troubles[tile]
	var errs []error
	for of, steps := range [...]struct{ rebuild, reset func() error }{
		receiving: {func() error { return t.rebuildRX(drain) }, func() error { return t.resetRX(drain) }},
		sending:   {t.rebuildTX, t.resetTX},
	} {
		switch trouble := &troubles[of]; {
		case trouble.overran.Load():
			errs = append(errs, steps.rebuild())
			trouble.overran.Store(false)
		case trouble.failed.Load():
			errs = append(errs, steps.reset())
		default:
			continue
		}
		// Clearing last forgets the other signs of the same failure; a new one
		// shows again in its completions. An overrun does not, so news of one that
		// comes during a reset stays for the next call.
		troubles[of].failed.Store(false)
	}
	return withFix(errors.Join(errs...))
}

func (t *tileQueues) resetRX(drain func()) error {
	if t.verbs.ModifyWQ(t.receiver.Queue, uverbs.WQError, uverbs.WQReset) != nil {
		if err := t.verbs.ModifyWQ(t.receiver.Queue, uverbs.WQReady, uverbs.WQReset); err != nil {
			return err
		}
	}
	t.rx.Stop(drain)
	if err := t.startWQ(); err != nil {
		return err
	}
	t.rx.Restart(t.receiver.memory, t.receiver.cq)
	return nil
}

// rebuildRX posts the frames last, when the old queue can no longer write to them.
func (t *tileQueues) rebuildRX(drain func()) (err error) {
	t.rx.Drain(drain)
	old := t.receiver
	if t.receiver, err = t.newReceiver(); err == nil {
		if err = t.startWQ(); err == nil {
			err = t.respread()
		}
	}
	if err != nil { // the tile still polls the old one, until Close frees both
		t.receiver.inherit(&old)
		return err
	}
	err = t.closePair(&old)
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
	t.sender = queuePair{}
	if err := t.openSender(); err != nil {
		t.sender.inherit(&old)
		return err
	}
	return t.closePair(&old)
}

// inherit makes p's closing close old as well.
func (p *queuePair) inherit(old *queuePair) {
	p.objects, p.mappings = append(old.objects, p.objects...), append(old.mappings, p.mappings...)
}
