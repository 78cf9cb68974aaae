package main

import (
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/tile"
)

// echoAgainstDPDK has a tile answer every packet in place, as the echo output does.
func echoAgainstDPDK(j receiveJob) func(*session) (result, error) {
	return pinned(func(s *session) (r result, err error) {
		j.sender = newSender()
		j.handler = func(*receiver) tile.Handler {
			return func(b *tile.Batch) { b.ReplyInPlace(tile.All) } // a failure shows in the digest
		}
		ours := &echoer{receiver: newReceiver(j)}
		defer ours.close()
		ours.out = ours.newSendCard()
		j.sender.SetRing(0, ours.out.ring, nil)
		script, err := ours.card.script.save(s.dir)
		if err != nil {
			return r, err
		}
		var peers []*cPeer
		for _, variant := range [][]string{{"vector", "prefetch"}, {"vector", "plain"}, {"scalar", "prefetch"}, {"scalar", "plain"}} {
			p, err := startDPDK(s, "dpdk_echo", nil, append([]string{script}, variant...)...)
			if err != nil {
				return r, err
			}
			defer p.stop()
			peers = append(peers, p)
		}
		r, err = raceC(s, ours, j.lap(), peers...)
		r.Limit = j.limit
		return r, err
	})
}

// An echoer is a receiver with a send queue.
type echoer struct {
	*receiver
	out *sendCard
}

func (e *echoer) lap() time.Duration {
	before := e.out.ring.Posted
	took := e.card.lap(func() int {
		taken := e.tile.Step()
		e.out.complete()
		return taken
	})
	e.digest += uint64(e.out.ring.Posted-before) + e.out.digest(backend.BurstSize)
	return took
}
