package selftest

import (
	"errors"
	"fmt"

	"github.com/millrace-io/millrace/internal/hw/sendring"
)

func recoveryChecks() []check {
	return []check{
		{name: "recover_receive", setup: oneTile, spends: true, run: func(r *rig) (string, error) { return r.checkRecovery(r.breakReceiver) }},
		{name: "recover_send", setup: oneTile, spends: true, run: func(r *rig) (string, error) { return r.checkRecovery(r.breakSender) }},
		{name: "stale_send_state", setup: oneTile, spends: true, observes: true, run: observeStaleState},
	}
}

// breakReceiver goes on past the entries that the card fetched before they were spoiled.
func (r *rig) breakReceiver() error {
	r.RX(0).Spoil()
	for range ringSize + 1 {
		frame := r.frame(plain4)
		settled := func() bool {
			r.poll()
			return r.failure.Load() != nil || r.arrivals[frame.serial].came
		}
		if !r.send(frame) || !r.await(settled) {
			return errors.New("with a wrong memory key, a frame was lost and no failure was reported")
		}
		if r.failure.Load() != nil {
			return nil
		}
	}
	return untried("the card accepted a wrong memory key")
}

func (r *rig) breakSender() error {
	r.sender.TX(0).Spoil()
	const beyondAnyInlining = 300
	frame, _ := r.engineFrame(plain4, beyondAnyInlining, sendring.NoOffload)
	switch finished := r.send(frame); {
	case !finished:
		return errors.New("a send with a wrong memory key got no completion")
	case r.failure.Load() == nil:
		return untried("the card accepted a wrong memory key")
	case r.sender.SendRing(0).Failed != 1:
		return fmt.Errorf("one send failed, and %d were counted", r.sender.SendRing(0).Failed)
	}
	return nil
}

// breakAndRepair returns the driver's report of the failure.
func (r *rig) breakAndRepair(breakQueue func() error) (reported string, err error) {
	if err := breakQueue(); err != nil {
		return "", err
	}
	reported = r.failure.Load().Err.Error()
	err = r.Halt(0)
	if err == nil {
		r.poll()
		err = errors.Join(r.Restart(0), r.sender.Restart(0)) // a healthy device needs nothing
	}
	if err != nil {
		return "", fmt.Errorf("%s; the repair: %w", reported, err)
	}
	r.failure.Store(nil)
	return reported, nil
}

func (r *rig) checkRecovery(breakQueue func() error) (string, error) {
	const frames = 2 * ringSize
	reported, err := r.breakAndRepair(breakQueue)
	if err != nil {
		return "", err
	}
	if err := r.stream(frames); err != nil {
		return "", fmt.Errorf("%s; after the repair, %w", reported, err)
	}
	return fmt.Sprintf("%s; after the repair, %d frames came back", reported, frames), nil
}

func observeStaleState(r *rig) (string, error) {
	if err := r.breakSender(); err != nil {
		return "", untried(err.Error())
	}
	if err := r.sender.ResetSenderUnqueried(0); err != nil {
		return "a failed send queue must be queried before its reset: " + err.Error(), nil
	}
	return "a failed send queue can be reset without a query", nil
}
