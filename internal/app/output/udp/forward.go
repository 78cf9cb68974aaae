package udp

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
)

// The kernel accepts datagrams for a neighbour that never answers, holds them
// for three seconds and discards them. So now and then a forwarder sends probes:
// ordinary datagrams, each alone, that must leave the socket before more follow.
const (
	probeInterval = 500 * time.Millisecond
	// One is not proof: the kernel may give up on the neighbour just then.
	probeCount = 2
)

var errSilent = errors.New("nothing leaves for the destination: it, or its gateway, does not answer ARP or neighbour discovery")

// A filler adds a chunk's datagrams to a batch, from first on, until end or until it is full.
type filler interface {
	fill(batch *mmsg.Batch, first, end int)
}

// A forwarder gets datagrams through a socket, and learns what it can of their fate.
type forwarder struct {
	*socket
	pinner runtime.Pinner

	probed time.Time
	probes int // still to send
	dead   bool
	// late has the losses that ICMP has reported of datagrams counted as sent.
	// Counts never fall, so later datagrams are counted as lost in their stead.
	late queue.Counts

	// These are of the current chunk.
	counts *queue.Counts
	next   int
	loss   error

	// The last error is kept, so that a run of them allocates nothing.
	lastErrno unix.Errno
	lastErr   error
}

// forward sends the datagrams from first to end, which lie in data.
func (f *forwarder) forward(c filler, data []byte, first, end int, counts *queue.Counts) error {
	f.pinner.Pin(f.socket)
	f.pinner.Pin(&data[:1][0])
	defer f.pinner.Unpin()
	f.counts = counts
	f.next = first
	f.loss = nil
	if f.dead || time.Since(f.probed) > probeInterval {
		f.probes = probeCount
	}
	for f.next < end {
		if f.probes > 0 {
			f.dead = !f.probe(c)
		} else {
			f.dead = !f.send(c, end-f.next)
		}
		if f.dead {
			f.loss = errSilent
			f.count(unreachable, end-f.next)
		}
	}
	for why, n := range f.late {
		if n > 0 {
			n = min(n, counts[queue.Sent])
			f.late[why] -= n
			counts[queue.Sent] -= n
			counts[why] += n
		}
	}
	return f.loss
}

func (f *forwarder) count(why queue.Reason, datagrams int) {
	f.counts.Add(why, datagrams)
	f.next += datagrams
}

// probe reports whether one datagram, sent alone, left the host or was refused.
func (f *forwarder) probe(c filler) (alive bool) {
	if f.dead && f.unsent() > 0 || !f.drain() {
		return false
	}
	f.takeReports()
	if f.dead { // they were of earlier probes, which have been counted
		f.late = queue.Counts{}
	}
	before := f.counts[queue.Sent]
	alive = f.send(c, 1) && f.drain()
	if alive {
		f.takeReports()
	} else if f.counts[queue.Sent] > before {
		f.counts[queue.Sent]--
		f.counts[unreachable]++
		f.loss = errSilent
	}
	f.probes--
	f.probed = time.Now()
	return alive
}

// send sends some of the next datagrams. It reports false if the socket is stuck.
func (f *forwarder) send(c filler, most int) (alive bool) {
	f.batch.Reset()
	c.fill(&f.batch, f.next, f.next+most)
	for f.batch.Pending() {
		n, errno := f.batch.Send(f.fd)
		switch {
		case errno == 0:
			f.accepted(n)
		case f.takeReports() || errno == unix.EINTR: // the error was an earlier datagram's
		case errno == unix.EAGAIN || errno == unix.ENOBUFS && f.unsent() > 0:
			if !f.waitForRoom() {
				return false
			}
		case f.batch.FallBack(errno):
			return true
		default:
			f.count(f.recordLoss(errno), f.batch.Skip())
		}
	}
	return true
}

// accepted counts datagrams that the kernel took. This host refuses a message
// before the call goes on to the next, so only the last can have been refused.
func (f *forwarder) accepted(datagrams int) {
	last := f.batch.Last()
	f.count(queue.Sent, datagrams-last)
	why := queue.Sent
	if errno := f.nextReport(); errno != 0 && f.isLocal {
		why = f.recordLoss(errno)
		for f.nextReport() != 0 { // older kernels report each segment
		}
	} else if errno != 0 {
		f.late[f.recordLoss(errno)]++
	}
	f.count(why, last)
}

func (f *forwarder) takeReports() (found bool) {
	for errno := f.nextReport(); errno != 0; errno = f.nextReport() {
		f.late[f.recordLoss(errno)]++
		found = true
	}
	return found
}

// recordLoss keeps an error for the log, and returns the reason to count it under.
func (f *forwarder) recordLoss(errno unix.Errno) queue.Reason {
	if errno != f.lastErrno {
		f.lastErrno = errno
		f.lastErr = fmt.Errorf("sending to %v: %w", f.to, errno)
	}
	f.loss = f.lastErr
	switch errno {
	case unix.ECONNREFUSED:
		return refused
	case unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EHOSTDOWN, unix.ENETDOWN, unix.ENODEV:
		return unreachable
	case unix.EMSGSIZE:
		return tooLarge
	}
	return queue.WriteError
}
