package selftest

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

func clockChecks() []check {
	return []check{{name: "timestamps", setup: oneTile, run: checkTimestamps}, {name: "wake_up", setup: oneTile, run: checkWakeUp}}
}

func checkTimestamps(r *rig) (string, error) {
	if !r.has("timestamps") {
		return "", untried("the kernel does not offer the card's clock")
	}
	var sent, seen [2]time.Time
	var stamps [2]int64
	for i := range stamps {
		time.Sleep(time.Duration(i) * 100 * time.Millisecond)
		frame := r.frame(plain4)
		sent[i] = time.Now()
		a := r.one(frame)
		seen[i], stamps[i] = time.Now(), a.unixNano
		if err := r.delivered(a, frame); err != nil {
			return "", err
		}
		const slack = time.Millisecond
		if stamp := time.Unix(0, stamps[i]); stamp.Before(sent[i].Add(-slack)) || stamp.After(seen[i].Add(slack)) {
			return "", fmt.Errorf("a frame's stamp is %v from the host's clock", stamp.Sub(sent[i]))
		}
	}
	least, most := sent[1].Sub(seen[0])*9/10, seen[1].Sub(sent[0])*11/10
	if apart := time.Duration(stamps[1] - stamps[0]); apart < least || apart > most {
		return "", fmt.Errorf("two frames are stamped %v apart, but came between %v and %v apart", apart, least, most)
	}
	return "two frames' stamps, and the time between them, agree with the host's clock", nil
}

func checkWakeUp(r *rig) (string, error) {
	const rounds = 5 // the request's sequence number has two bits
	q := r.Queues(0)[0]
	for round := range rounds {
		fd := q.Arm()
		if fd < 0 {
			return "", untried("the kernel gave no completion channel")
		}
		readable := func() bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		}
		if readable() {
			return "", errors.New("an empty queue woke its tile")
		}
		if !r.send(r.frame(plain4)) || !r.await(readable) {
			return "", fmt.Errorf("frame %d did not wake its tile", round+1)
		}
		q.Woken()
		r.poll()
	}
	return fmt.Sprintf("each of %d frames woke a sleeping tile", rounds), nil
}
