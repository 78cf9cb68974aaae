package main

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// forward gives each forwarder a backlog on loopback in turn, and takes its CPU
// time until all of it has reached a socket. Both sleep when they have no work.
func forward(s *session) (r result, err error) {
	if !s.isolated {
		return r, skipped("needs root")
	}
	if err := needTools("socat"); err != nil {
		return r, err
	}
	sink, err := listen(loopback, 0)
	if err != nil {
		return r, err
	}
	defer sink.Close()
	ours, err := s.startMillrace(fmt.Sprintf("run --flow udp:%d --output udp:%v", port, sink.LocalAddr()))
	if err != nil {
		return r, err
	}
	defer ours.kill()
	peer, err := s.start("", "socat", "-u", fmt.Sprintf("UDP4-RECV:%d,rcvbuf=%d", port+1, socketBuffer), fmt.Sprint("UDP4-SENDTO:", sink.LocalAddr()))
	if err != nil {
		return r, err
	}
	defer peer.kill()
	err = peer.await("forward", func() bool {
		return sendDatagrams(sink, port+1, 1) == nil && discardFor(sink, 100*time.Millisecond) > 0
	})
	if err = errors.Join(err, ours.freeze(), peer.freeze()); err != nil {
		return r, err
	}
	r, err = alternate(s.turns(20), forwardingRound(ours, port, sink), forwardingRound(peer, port+1, sink))
	r.Note = "socat; sockets on loopback"
	return r, err
}

// discardFor empties a socket until it has been silent for a while.
func discardFor(c *net.UDPConn, silence time.Duration) (packets int) {
	for payload := make([]byte, smallPayload); c.SetReadDeadline(time.Now().Add(silence)) == nil; packets++ {
		if _, err := c.Read(payload); err != nil {
			break
		}
	}
	return packets
}

func forwardingRound(p *process, port uint16, sink *net.UDPConn) func() (float64, error) {
	const offered = 2048 // a socket that the system keeps small holds fewer
	return func() (float64, error) {
		cpu := p.cpuTime()
		if err := errors.Join(sendDatagrams(sink, port, offered), p.thaw()); err != nil {
			return 0, err
		}
		forwarded := 0
		err := p.await("forward", func() bool {
			time.Sleep(30 * time.Millisecond) // waking a reader would add to its cost
			n := discardFor(sink, time.Millisecond)
			forwarded += n
			return forwarded >= offered || n == 0 && forwarded > 0
		})
		err = errors.Join(err, p.freeze())
		return float64(p.cpuTime()-cpu) / float64(forwarded), err
	}
}
