package main

import (
	"errors"
	"fmt"
	"time"
)

// generate lets each sender run flat out for a turn, and divides its CPU time,
// the kernel's included, by the 60-byte frames that crossed its veth pair.
func generate(s *session) (result, error) {
	return s.againstTestpmd(func(n *network) (millrace, testpmdMode string) {
		return fmt.Sprintf("gen --to %v:%d --duration 5m", n.ours.sink, port),
			fmt.Sprintf("txonly --txpkts 60 --eth-peer 0,%s --tx-ip %v,%v --tx-udp %d", sinkMAC, n.peer.near, n.peer.sink, port)
	}, func(n *network, ours, peer *process) (result, error) {
		r, err := alternate(s.turns(50), sendingTurn(ours, &n.ours), sendingTurn(peer, &n.peer))
		r.Limit, r.Note = 1, "dpdk-testpmd txonly; AF_XDP copy mode on veth"
		return r, err
	})
}

func sendingTurn(p *process, v *veth) func() (float64, error) {
	const turn, leastFrames = 40 * time.Millisecond, 10000
	return func() (float64, error) {
		cpu := p.cpuTime()
		before, err := v.sent()
		if err = errors.Join(err, p.thaw()); err != nil {
			return 0, err
		}
		time.Sleep(turn)
		err = p.await("send", func() bool {
			now, err := v.sent()
			return err != nil || now-before >= leastFrames
		})
		if err = errors.Join(err, p.freeze()); err != nil {
			return 0, err
		}
		after, err := v.sent()
		return float64(p.cpuTime()-cpu) / float64(after-before), err
	}
}
