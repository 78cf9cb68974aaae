package main

import (
	"fmt"
	"time"
)

// idle measures a daemon that gets no traffic, against a core that spins.
func idle(backend string) func(*session) (result, error) {
	return func(s *session) (r result, err error) {
		n, err := s.newNetwork()
		if err != nil {
			return r, err
		}
		defer n.close()
		p, err := s.startMillrace(fmt.Sprintf("run --interface %s --backend %s --flow udp:%d", n.ours.name, backend, port))
		if err != nil {
			return r, err
		}
		defer p.kill()
		time.Sleep(500 * time.Millisecond) // for the work of starting to end
		cpu, start := p.cpuTime(), time.Now()
		time.Sleep(3 * time.Second)
		share := float64(p.cpuTime()-cpu) / float64(time.Since(start))
		return result{Ours: 100 * share, Peer: 100, Ratio: share, Unit: "% of core", Limit: 0.01, Note: "a whole core"}, p.checkDelivered(0)
	}
}
