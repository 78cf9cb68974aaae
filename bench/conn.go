package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// A connLoad is a library's server, and what a client asks of it in one round.
type connLoad struct {
	server, client string
	count          int
	unit           string
	perUnit        float64 // of count
}

var (
	dnsQueries   = connLoad{"dns", "dns", 2000, "ns/query", 1}
	dnsLoad      = connLoad{"dns", "dnsload", 16_000, "ns/query", 1}
	quicUpload   = connLoad{"quic", "upload", 20_000_000, "ns/kB", 1000}
	quicDownload = connLoad{"quic", "download", 20_000_000, "ns/kB", 1000}
)

// on measures the CPU time of the server's whole process, on a connection from the
// named method of an engine and on a net.UDPConn. Neither is pinned.
func (l connLoad) on(method, backend string, limit float64) func(*session) (result, error) {
	return func(s *session) (r result, err error) {
		program := filepath.Join(s.dir, "connbench")
		if _, err := os.Stat(program); err != nil {
			return r, skipped("needs test/interop/connbench, which bench/run builds")
		}
		n, err := s.newNetwork()
		if err != nil {
			return r, err
		}
		defer n.close()
		ours, err := s.start("listening", program, "serve", l.server, n.ours.address(), method, backend, n.ours.name)
		if err != nil {
			return r, err
		}
		defer ours.kill()
		peer, err := s.start("listening", program, "serve", l.server, n.peer.address(), "kernel")
		if err != nil {
			return r, err
		}
		defer peer.kill()
		r, err = alternate(s.turns(5), l.round(n, &n.ours, program, ours), l.round(n, &n.peer, program, peer))
		r.Unit, r.Limit = l.unit, limit
		r.Note = fmt.Sprintf("the same server on net.UDPConn; ours by %s on %s", method, backend)
		return r, err
	}
}

func (v *veth) address() string { return fmt.Sprintf("%v:%d", v.near, port) }

func (l connLoad) round(n *network, v *veth, program string, server *process) func() (float64, error) {
	return func() (float64, error) {
		before := server.cpuTime()
		err := n.atFarEnd(func() error {
			if out, err := exec.Command(program, l.client, v.address(), fmt.Sprint(l.count)).CombinedOutput(); err != nil {
				return fmt.Errorf("the client: %w: %s\nthe server: %s", err, out, server.output())
			}
			return nil
		})
		return float64(server.cpuTime()-before) * l.perUnit / float64(l.count), err
	}
}
