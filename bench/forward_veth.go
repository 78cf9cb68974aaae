package main

import (
	"errors"
	"fmt"
	"time"
)

// forwardAgainstTestpmd compares the daemon with DPDK's forwarder, both on AF_XDP.
func forwardAgainstTestpmd(s *session) (result, error) {
	return s.againstTestpmd(func(n *network) (millrace, testpmdMode string) {
		return forwardCommand(&n.ours, ",keep-source,bypass"), "mac --eth-peer 0," + sinkMAC
	}, func(n *network, ours, peer *process) (result, error) {
		r, err := raceForwarders(s, n, ours, peer, 1, byTheClock)
		r.Limit, r.Note = 1, "dpdk-testpmd mac; AF_XDP copy mode on veth"
		return r, err
	})
}

// forwardAgainstKernel compares the daemon with itself, with and without bypass.
func forwardAgainstKernel(options string, limit float64) func(*session) (result, error) {
	return func(s *session) (r result, err error) {
		own, tested, err := twoCPUs()
		if err != nil {
			return r, err
		}
		n, err := s.newNetwork()
		if err != nil {
			return r, err
		}
		defer n.close()
		// Otherwise a GSO message would cross the veth whole, as it crosses no wire.
		if err := ip("link set %s gso_max_segs 1\nlink set %s gso_max_segs 1", n.ours.name, n.peer.name); err != nil {
			return r, err
		}
		var daemons []*process
		for _, command := range []string{
			forwardCommand(&n.ours, options+",bypass") + " --interface " + n.ours.name,
			forwardCommand(&n.peer, options) + " --interface " + n.peer.name,
		} {
			p, err := s.startMillrace(fmt.Sprintf("%s --backend afxdp --xdp-mode copy --ring-size 8192 --cpus %d", command, tested))
			if err != nil {
				return r, err
			}
			defer p.kill()
			if err := p.freeze(); err != nil {
				return r, err
			}
			daemons = append(daemons, p)
		}
		r, err = onCPU(own, func() (result, error) { return raceForwarders(s, n, daemons[0], daemons[1], 2, byCPUTime) })
		r.Limit, r.Note = limit, fmt.Sprintf("against udp%s without bypass; AF_XDP in, on veth", options)
		return r, err
	}
}

func forwardCommand(v *veth, options string) string {
	return fmt.Sprintf("run --flow udp:%v:%d --output udp:%v:%d%s", v.near, port, v.sink, port+1, options)
}

// A vethForwarder is a frozen program that sends on what comes in by its veth. As
// for receiving, a round is the kernel's cost of filling its ring, and then the
// cost of emptying it.
type vethForwarder struct {
	xdpReceiver
	veth *veth
}

// A drainTimer thaws a forwarder until it has sent so many frames, and returns the
// cost of each. It reports false if other programs spoiled the timing.
type drainTimer func(f *vethForwarder, frames uint64) (cost float64, sound bool, err error)

func raceForwarders(s *session, n *network, ours, peer *process, fills int, drain drainTimer) (result, error) {
	var rounds []func() (float64, error)
	for _, f := range []*vethForwarder{{xdpReceiver{process: ours}, &n.ours}, {xdpReceiver{process: peer}, &n.peer}} {
		defer f.close()
		if err := f.open(n, f.veth); err != nil {
			return result{}, err
		}
		round := func() (float64, error) { return f.round(fills, drain) }
		for range 5 { // the first packets find the route
			if _, err := round(); err != nil {
				return result{}, err
			}
		}
		rounds = append(rounds, round)
	}
	return alternate(s.turns(100/fills), rounds[0], rounds[1])
}

func (f *vethForwarder) round(fills int, drain drainTimer) (float64, error) {
	for range 200 {
		filling, allInline := 0.0, true
		for range fills {
			cost, inline, err := f.fill()
			if err != nil {
				return 0, err
			}
			filling += cost / float64(fills)
			allInline = allInline && inline
		}
		draining, sound, err := drain(f, uint64(fills*roundPackets))
		if err != nil || allInline && sound {
			return filling + draining, err
		}
	}
	return 0, skipped("the machine is too busy to time a round")
}

// A sighting is how many frames had been sent at a time.
type sighting struct {
	frames uint64
	at     time.Duration
}

// watch thaws the forwarder until it has sent so many frames. It returns sightings
// of it at work, a few bursts apart.
func (f *vethForwarder) watch(frames uint64) (sightings []sighting, err error) {
	const apart = 256
	before, err := f.veth.sent()
	if err = errors.Join(err, f.thaw()); err != nil {
		return nil, err
	}
	next := uint64(1)
	for began := time.Now(); ; {
		sent, err := f.veth.sent()
		now := sighting{sent - before, time.Since(began)}
		switch {
		case err != nil || now.frames >= frames:
			return sightings, err
		case now.at > 20*time.Second:
			return nil, fmt.Errorf("%v forwarded %d of %d packets:\n%s", f.cmd.Args, now.frames, frames, f.output())
		case now.frames >= next:
			sightings = append(sightings, now)
			next = now.frames + apart
		}
	}
}

// byTheClock suits a program that does all on one thread, and spins when it has no
// work. The median leaves out the stretches in which it lost its CPU.
func byTheClock(f *vethForwarder, frames uint64) (float64, bool, error) {
	sightings, err := f.watch(frames)
	time.Sleep(200 * time.Microsecond) // for it to give the frames back
	if err = errors.Join(err, f.freeze()); err != nil || len(sightings) < 6 {
		return 0, false, err
	}
	var costs []float64
	for i, s := range sightings[1:] {
		costs = append(costs, float64(s.at-sightings[i].at)/float64(s.frames-sightings[i].frames))
	}
	return median(costs), true, nil
}

// byCPUTime adds up all of a program's threads.
func byCPUTime(f *vethForwarder, frames uint64) (float64, bool, error) {
	before := f.cpuTime()
	_, err := f.watch(frames)
	err = errors.Join(err, f.freeze())
	return float64(f.cpuTime()-before) / float64(frames), true, err
}
