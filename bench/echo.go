package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os/exec"
	"strings"

	"github.com/millrace-io/millrace/internal/app/gen"
)

// echoLatency has millrace gen, on sockets at the far end of a veth pair, time
// the echo output and a plain Go server in turn. The Go server is not pinned, as
// locking a goroutine to a thread would slow its wake-ups.
func echoLatency(backend string) func(*session) (result, error) {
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
		ours, err := s.startMillrace(fmt.Sprintf("run --interface %s --backend %s --flow udp:%v:%d --output echo --cpus %d", n.ours.name, backend, n.ours.near, port, tested))
		if err != nil {
			return r, err
		}
		defer ours.kill()
		server, err := listen(n.peer.near, port)
		if err != nil {
			return r, err
		}
		defer server.Close()
		go serveEcho(server)
		var ourTail, peerTail []float64
		if r, err = alternate(s.turns(3), s.echoRound(n, &n.ours, own, &ourTail), s.echoRound(n, &n.peer, own, &peerTail)); err == nil {
			r.Unit, r.Note = "us", fmt.Sprintf("a Go socket server; median round trip at 10,000 a second; p99: ours %.0f, peer %.0f", median(ourTail), median(peerTail))
		}
		return r, err
	}
}

func serveEcho(c *net.UDPConn) {
	for payload := make([]byte, 2048); ; {
		n, from, err := c.ReadFromUDPAddrPort(payload)
		if err != nil {
			return
		}
		_, _ = c.WriteToUDPAddrPort(payload[:n], from) // the client counts the loss
	}
}

func (s *session) echoRound(n *network, v *veth, cpu int, tail *[]float64) func() (float64, error) {
	return func() (float64, error) {
		var summary struct{ Echo gen.Echo }
		err := n.atFarEnd(func() error {
			args := fmt.Sprintf("gen --to %v:%d --rate 10000 --count 3000 --latency --cpus %d --summary -", v.near, port, cpu)
			client, log := exec.Command(s.millrace, strings.Fields(args)...), new(strings.Builder)
			client.Stderr = log
			out, err := client.Output()
			if err != nil {
				return fmt.Errorf("millrace %s: %w:\n%s", args, err, log)
			}
			return json.Unmarshal(out, &summary)
		})
		if err == nil && summary.Echo.Lost > 0 {
			err = fmt.Errorf("%d replies from %v were lost", summary.Echo.Lost, v.near)
		}
		*tail = append(*tail, summary.Echo.RoundTrips.P99)
		return summary.Echo.RoundTrips.P50, err
	}
}
