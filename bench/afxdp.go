package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/afxdp/xsk"
)

// A sender on veth is slower than either receiver, which spins for the rest, so
// a receiver's CPU time would say only how slow the sender is. A round therefore
// times the two halves of receiving apart, and neither half has any spinning:
//
//  1. With the receiver frozen, this thread fills its ring. The kernel runs the
//     XDP program and copies each frame on the sender's CPU time.
//  2. The receiver is thawed, and its ring's index is watched as it empties.
const (
	roundPackets = 1920 // DPDK's ring holds 2048
	segments     = 64   // a write is cut into this many, which keeps the sender's own cost small
	smallPayload = 18
)

func receiveAFXDP(s *session) (result, error) {
	return s.againstTestpmd(func(*network) (millrace, testpmdMode string) {
		return fmt.Sprintf("run --flow udp:%d", port), "rxonly"
	}, func(n *network, ours, peer *process) (r result, err error) {
		a, b := xdpReceiver{process: ours}, xdpReceiver{process: peer}
		defer a.close()
		defer b.close()
		if err := errors.Join(a.open(n, &n.ours), b.open(n, &n.peer)); err != nil {
			return r, err
		}
		if r, err = alternate(s.turns(150), a.round, b.round); err != nil {
			return r, err
		}
		r.Limit = 1
		r.Note = fmt.Sprintf("dpdk-testpmd rxonly; of which in the process: ours %.1f, peer %.1f", median(a.draining), median(b.draining))
		return r, ours.checkDelivered(a.offered)
	})
}

// checkDelivered stops millrace, which must have delivered all that it was offered.
func (p *process) checkDelivered(offered int) error { return p.checkCount("delivered", offered) }

// checkCount stops millrace, whose summary must have the count.
func (p *process) checkCount(name string, offered int) error {
	if err := errors.Join(p.thaw(), p.cmd.Process.Signal(unix.SIGTERM)); err != nil {
		return err
	}
	<-p.ended
	if !regexp.MustCompile(fmt.Sprintf(`%q: %d\b`, name, offered)).MatchString(p.output()) {
		return fmt.Errorf("millrace has not %s all %d packets:\n%s", name, offered, p.output())
	}
	return nil
}

type xdpReceiver struct {
	*process
	sender             *net.UDPConn
	memory             *os.File
	producer, consumer int64 // the addresses of its receive ring's indexes
	offered            int
	draining           []float64
}

// The receive ring is the mapping of a socket at offset 0.
var receiveRing = regexp.MustCompile(`(?m)^([0-9a-f]+)-\S+ rw-s 0+ .* socket:`)

func (x *xdpReceiver) open(n *network, v *veth) error {
	proc := fmt.Sprintf("/proc/%d/", x.cmd.Process.Pid)
	maps, err := os.ReadFile(proc + "maps")
	found := receiveRing.FindAllSubmatch(maps, -1)
	if err != nil || len(found) != 1 {
		return errors.Join(err, fmt.Errorf("%s has %d receive rings, want 1", x.cmd.Path, len(found)))
	}
	base, _ := strconv.ParseInt(string(found[0][1]), 16, 64)
	layout, err := xsk.Layout()
	if err != nil {
		return err
	}
	x.producer, x.consumer = base+int64(layout.Rx.Producer), base+int64(layout.Rx.Consumer)
	if x.memory, err = os.Open(proc + "mem"); err != nil {
		return err
	}
	return n.atFarEnd(func() (err error) {
		if x.sender, err = net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(v.near, port))); err != nil {
			return err
		}
		return setOption(x.sender, unix.SOL_UDP, unix.UDP_SEGMENT, smallPayload)
	})
}

func (x *xdpReceiver) close() {
	if x.sender != nil {
		x.sender.Close()
	}
	x.memory.Close()
}

// index reads as 0 once the process has ended, which freeze then reports.
func (x *xdpReceiver) index(address int64) uint32 {
	var b [4]byte
	_, _ = x.memory.ReadAt(b[:], address)
	return binary.NativeEndian.Uint32(b[:])
}

// round tries again if other programs had a CPU at the wrong moment.
func (x *xdpReceiver) round() (float64, error) {
	for range 200 {
		kernel, inline, err := x.fill()
		if err != nil {
			return 0, err
		}
		user, watched, err := x.drain()
		if err != nil {
			return 0, err
		}
		if inline && watched {
			x.draining = append(x.draining, user)
			return kernel + user, nil
		}
	}
	return 0, skipped("the machine is too busy to time a round")
}

// fill reports whether the kernel did its part on this thread, as it does
// unless it has handed its work to ksoftirqd.
func (x *xdpReceiver) fill() (cost float64, inline bool, err error) {
	var payloads [segments * smallPayload]byte
	before, start := x.index(x.producer), threadCPUTime()
	for range roundPackets / segments {
		if _, err := x.sender.Write(payloads[:]); err != nil {
			return 0, false, err
		}
	}
	cost = float64(threadCPUTime()-start) / roundPackets
	x.offered += roundPackets
	filled := func() bool { return x.index(x.producer)-before >= roundPackets }
	return cost, filled(), x.await("get every packet", filled)
}

// drain times from the index's first move, so that waking up is left out.
func (x *xdpReceiver) drain() (cost float64, watched bool, err error) {
	start, end := x.index(x.consumer), x.index(x.producer)
	if err := x.thaw(); err != nil {
		return 0, false, err
	}
	var first, last struct {
		index uint32
		at    time.Duration
	}
	first.index, last.index = start, start
	for began := time.Now(); last.index != end && time.Since(began) < 20*time.Millisecond; {
		if last.index, last.at = x.index(x.consumer), time.Since(began); first.index == start {
			first = last
		}
	}
	err = x.await("take every packet", func() bool { return x.index(x.consumer) == end })
	time.Sleep(200 * time.Microsecond) // for it to give the frames back
	packets := last.index - first.index
	return float64(last.at-first.at) / float64(packets), packets > roundPackets/2, errors.Join(err, x.freeze())
}

func setOption(c *net.UDPConn, level, option, value int) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) }), err)
}
