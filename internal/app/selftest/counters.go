package selftest

import "fmt"

func counterChecks() []check {
	return []check{
		{name: "flow_counter", setup: threeTiles, spends: true, run: checkFlowCounter},
		{name: "port_counters", setup: threeTiles, run: checkPortCounters},
	}
}

func checkFlowCounter(r *rig) (string, error) {
	const taken = 5
	read, ok, err := r.CountOwn(r.rule, &r.scope, r.fromMAC)
	if err != nil {
		return "", err
	}
	if !ok {
		return "", untried("the card or the kernel offers no flow counters")
	}
	batch := []probe{r.frame(frameSpec{dstPort: otherPort})}
	for i := range taken {
		batch = append(batch, r.frame(frameSpec{v6: i%2 == 1}))
	}
	for i, a := range r.loop(batch...) {
		if err := r.returned(a, batch[i].bytes); err != nil {
			return "", err
		}
	}
	var counted uint64
	r.await(func() bool {
		counted, err = read()
		return err != nil || counted >= taken
	})
	if err == nil && counted != taken {
		err = fmt.Errorf("the rule took %d frames, and the card counted %d", taken, counted)
	}
	return fmt.Sprintf("the card counted the %d frames that the rule took, and not the one that it left", taken), err
}

// checkPortCounters can only read them, as nothing harmless makes a port discard.
func checkPortCounters(r *rig) (string, error) {
	counts, ok := r.PortCounts()
	if !ok {
		return "", untried("the port shows no counters of its own, as is usual for a virtual function")
	}
	if failure := r.failure.Load(); failure != nil {
		return "", failure.Err
	}
	return fmt.Sprintf("they can be read: %d discards, %d pause frames sent and %d received meanwhile", counts.Discards, counts.PauseSent, counts.PauseReceived), nil
}
