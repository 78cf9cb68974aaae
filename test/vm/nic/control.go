package nic

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Control carries out a test's request, and returns once the card has written
// the events and completions that follow from it. The README lists the requests.
func (d *Device) Control(words []string) (answer string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case len(words) == 1 && words[0] == "status":
		return d.status(), nil
	case len(words) == 2 && words[0] == "compress":
		wait, err := time.ParseDuration(words[1])
		if err != nil {
			return "", err
		}
		d.holdTime = wait
		for _, o := range d.objects[kindCQ] {
			d.releaseHeld(o.state.(*cq))
		}
		return "", nil
	case len(words) == 2 && words[0] == "discard":
		return "", addTo(&d.port.counters.toDiscard, words[1])
	case len(words) == 3 && words[0] == "pause" && words[1] == "sent":
		return "", addTo(&d.port.counters.pauseSent, words[2])
	case len(words) == 3 && words[0] == "pause" && words[1] == "received":
		return "", addTo(&d.port.counters.pauseReceived, words[2])
	case len(words) == 3 && slices.Contains([]string{"fail", "spoil", "overrun"}, words[0]):
		return "", d.inject(words[0], words[1], words[2])
	}
	return "", fmt.Errorf("unknown request %q; see test/vm/README.md", strings.Join(words, " "))
}

func addTo(counter *uint64, text string) error {
	n, err := strconv.ParseUint(text, 10, 32)
	if err == nil {
		*counter += n
	}
	return err
}

var queueKinds = map[string]*kind{"rq": kindRQ, "sq": kindSQ}

func (w *workQueue) base() *workQueue { return w }

func queueOf(o *object) *workQueue { return o.state.(interface{ base() *workQueue }).base() }

// processQueues lists the queues of processes by the age of their UARs, so that
// one that is rebuilt keeps its place, and then by their own.
func (d *Device) processQueues(k *kind) []*object {
	queues := slices.DeleteFunc(slices.Collect(maps.Values(d.objects[k])), func(o *object) bool { return !queueOf(o).cq.ofProcess })
	slices.SortFunc(queues, func(a, b *object) int {
		return cmp.Or(queueOf(a).cq.uarSerial-queueOf(b).cq.uarSerial, a.serial-b.serial)
	})
	return queues
}

func (d *Device) inject(what, kindName, index string) error {
	if queueKinds[kindName] == nil {
		return fmt.Errorf("%q is neither rq nor sq", kindName)
	}
	queues := d.processQueues(queueKinds[kindName])
	n, err := strconv.Atoi(index)
	if err != nil || n < 0 || n >= len(queues) {
		return fmt.Errorf("there is no %s %s: processes have %d, counted from 0", kindName, index, len(queues))
	}
	w := queueOf(queues[n])
	if w.state != stateReady {
		return fmt.Errorf("%s %d is in state %s, not ready", kindName, n, stateNames[w.state])
	}
	d.logf("injected: %s %s %d (%#x)", what, kindName, n, w.id)
	switch what {
	case "spoil":
		w.spoiled = true
	case "overrun":
		d.releaseHeld(w.cq)
		d.overrun(w.cq)
	case "fail":
		d.kill(w)
		switch q := queues[n].state.(type) {
		case *rq:
			d.flushRQ(q)
		case *sq:
			d.runSQ(q, q.posted())
		}
	}
	return nil
}

var stateNames = map[uint32]string{stateReset: "reset", stateReady: "ready", stateError: "error"}

func (d *Device) status() string {
	var text strings.Builder
	for _, name := range []string{"rq", "sq"} {
		for n, o := range d.processQueues(queueKinds[name]) {
			fmt.Fprintf(&text, "%s %d %s\n", name, n, stateNames[queueOf(o).state])
		}
	}
	fmt.Fprintf(&text, "compressed %d\nlooped %d\n", d.compressed, d.looped)
	return text.String()
}
