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

// A composer turns a chunk's datagrams into messages.
type composer interface {
	// compose adds a message to the outbox, of at least one datagram from first
	// on, and returns how many.
	compose(first, most int) int
	size(i int) int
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
func (f *forwarder) forward(c composer, data []byte, first, end int, counts *queue.Counts) error {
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
			f.settle(unreachable, end-f.next)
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

func (f *forwarder) settle(why queue.Reason, datagrams int) {
	f.counts.Add(why, datagrams)
	f.next += datagrams
}

// probe reports whether one datagram, sent alone, left the host or was refused.
func (f *forwarder) probe(c composer) (alive bool) {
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
func (f *forwarder) send(c composer, most int) (alive bool) {
	var runs [mmsg.OutboxSize]uint8 // datagrams by message
	f.outbox.Reset()
	for n := 0; n < most && f.outbox.Len() < mmsg.OutboxSize; {
		run := c.compose(f.next+n, most-n)
		runs[f.outbox.Len()-1] = uint8(run)
		n += run
	}
	for m := 0; m < f.outbox.Len(); {
		n, errno := f.outbox.Send(f.fd, m)
		if n > 0 {
			f.accepted(runs[m : m+n])
			m += n
			continue
		}
		switch run := int(runs[m]); {
		case f.takeReports() || errno == unix.EINTR: // the error was an earlier datagram's
		case errno == unix.EAGAIN || errno == unix.ENOBUFS && f.unsent() > 0:
			if !f.waitForRoom() {
				return false
			}
		case run > 1 && (errno == unix.EINVAL || errno == unix.EMSGSIZE || errno == unix.EIO):
			// Segments must fit the MTU, and some devices and IPsec take none.
			f.unsegmented = c.size(f.next)
			return true
		default:
			f.settle(f.explain(errno), run)
			m++
		}
	}
	return true
}

// accepted counts messages that the kernel took. This host refuses a message
// before the call goes on to the next, and that ends the call.
func (f *forwarder) accepted(runs []uint8) {
	last := len(runs) - 1
	for _, run := range runs[:last] {
		f.settle(queue.Sent, int(run))
	}
	why := queue.Sent
	if errno := f.nextReport(); errno != 0 && f.isLocal {
		why = f.explain(errno)
		for f.nextReport() != 0 { // older kernels report each segment
		}
	} else if errno != 0 {
		f.late[f.explain(errno)]++
	}
	f.settle(why, int(runs[last]))
}

func (f *forwarder) takeReports() (found bool) {
	for errno := f.nextReport(); errno != 0; errno = f.nextReport() {
		f.late[f.explain(errno)]++
		found = true
	}
	return found
}

// explain makes an error the chunk's loss, and returns its reason.
func (f *forwarder) explain(errno unix.Errno) queue.Reason {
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
