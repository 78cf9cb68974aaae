package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const port = 9000

// A veth is a pair whose near end is in the benchmark's namespace.
type veth struct {
	name      string
	near, far netip.Addr
	// Frames for sink go to a MAC that the far end lacks, so it drops them at once.
	sink netip.Addr
}

const nearMAC, sinkMAC = "02:00:00:00:00:02", "02:00:00:00:00:03"

// A network is a veth pair for us and one for the peer, and a thread in the
// namespace that has their far ends.
type network struct {
	ours, peer veth
	calls      chan func()
}

func (s *session) newNetwork() (*network, error) {
	if !s.isolated {
		return nil, skipped("needs root")
	}
	if err := needTools("ip"); err != nil {
		return nil, err
	}
	n := &network{calls: make(chan func())}
	go func() {
		runtime.LockOSThread() // for good, so that the namespace ends with the thread
		for call := range n.calls {
			call()
		}
	}()
	var thread int
	err := n.atFarEnd(func() error {
		thread = unix.Gettid()
		return unix.Unshare(unix.CLONE_NEWNET)
	})
	for i, v := range []*veth{&n.ours, &n.peer} {
		addr := func(host byte) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(i), host}) }
		if *v = (veth{fmt.Sprint("bench", i), addr(2), addr(1), addr(3)}); err == nil {
			err = n.connect(v, thread)
		}
	}
	if err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

// connect leaves IPv6 without addresses, so that only our packets cross.
func (n *network) connect(v *veth, farThread int) error {
	configure := func(own, other netip.Addr, otherMAC string) error {
		return ip("link set %[1]s addrgenmode none\naddress add %[2]v/24 dev %[1]s\nlink set %[1]s up\nneighbour add %[3]v lladdr %[4]s dev %[1]s", v.name, own, other, otherMAC)
	}
	const queues = "numrxqueues 1 numtxqueues 1"
	if err := ip("link add %[1]s address %[2]s %[3]s type veth peer name %[1]s %[3]s netns %[4]d", v.name, nearMAC, queues, farThread); err != nil {
		return err
	}
	return errors.Join(configure(v.near, v.sink, sinkMAC), n.atFarEnd(func() error { return configure(v.far, v.near, nearMAC) }))
}

func ip(format string, args ...any) error {
	cmd, batch := exec.Command("ip", "-batch", "-"), fmt.Sprintf(format, args...)
	cmd.Stdin = strings.NewReader(batch + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %s: %w: %s", batch, err, out)
	}
	return nil
}

// atFarEnd calls f there. Sockets and processes that it makes stay there.
func (n *network) atFarEnd(f func() error) error {
	done := make(chan error)
	n.calls <- func() { done <- f() }
	return <-done
}

func (n *network) close() {
	_, _ = ip("link delete %s", n.ours.name), ip("link delete %s", n.peer.name) // they may not have been made
	close(n.calls)
}

// sent returns how many frames have crossed from the near end.
func (v *veth) sent() (uint64, error) {
	text, err := os.ReadFile("/sys/class/net/" + v.name + "/statistics/tx_packets")
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
}
