package output

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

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
	late tally

	// These are of the current chunk.
	tally *tally
	next  int
	loss  error

	// The last error is kept, so that a run of them allocates nothing.
	lastErrno unix.Errno
	lastErr   error
}

func (f *forwarder) forward(c composer, data []byte, count int, t *tally) error {
	f.pinner.Pin(f.socket)
	f.pinner.Pin(&data[:1][0])
	defer f.pinner.Unpin()
	f.tally, f.next, f.loss = t, 0, nil
	if f.dead || time.Since(f.probed) > probeInterval {
		f.probes = probeCount
	}
	for alive := true; f.next < count; f.dead = !alive {
		if !alive {
			f.loss = errSilent
			f.settle(unreachable, count-f.next)
		} else if f.probes > 0 {
			alive = f.probe(c)
		} else {
			alive = f.send(c, count-f.next)
		}
	}
	for why, n := range f.late {
		n = min(n, t[sent])
		f.late[why], t[sent], t[why] = f.late[why]-n, t[sent]-n, t[why]+n
	}
	return f.loss
}

func (f *forwarder) settle(why reason, datagrams int) {
	f.tally.add(why, datagrams)
	f.next += datagrams
}

// probe reports whether one datagram, sent alone, left the host or was refused.
func (f *forwarder) probe(c composer) (alive bool) {
	if f.dead && f.unsent() > 0 || !f.drain() {
		return false
	}
	if f.takeReports(); f.dead { // they were of earlier probes, which have been counted
		f.late = tally{}
	}
	before := f.tally[sent]
	alive = f.send(c, 1) && f.drain()
	if alive {
		f.takeReports()
	} else if f.tally[sent] > before {
		f.tally[sent]--
		f.tally[unreachable]++
		f.loss = errSilent
	}
	f.probes, f.probed = f.probes-1, time.Now()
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
		f.settle(sent, int(run))
	}
	why := sent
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
func (f *forwarder) explain(errno unix.Errno) reason {
	if errno != f.lastErrno {
		f.lastErrno, f.lastErr = errno, fmt.Errorf("sending to %v: %w", f.to, errno)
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
	return writeError
}
