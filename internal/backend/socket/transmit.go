package socket

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// What every kernel with UDP GSO takes in one message.
const (
	maxSegments     = 64
	maxSegmentBytes = maxIPLength - packet.IPv6Size - packet.UDPSize
)

// transmit empties the queue, socket by socket. Each socket's order is kept.
func (s *Sender) transmit() {
	var done [mmsg.OutboxSize]bool
	var room [mmsg.OutboxSize]uint16
	for first := range s.queued {
		if done[first] {
			continue
		}
		batch := room[:0]
		for i := first; i < len(s.queued); i++ {
			if s.queued[i].fd == s.queued[first].fd {
				batch, done[i] = append(batch, uint16(i)), true
			}
		}
		for len(batch) > 0 {
			batch = s.sendBatch(batch)
		}
	}
	s.queued, s.used = s.queued[:0], 0
}

// sendBatch sends queued datagrams that share a socket. If it finds that one
// must be sent another way, it returns that one and those after it.
func (s *Sender) sendBatch(batch []uint16) (again []uint16) {
	var runs [mmsg.OutboxSize]uint8 // datagrams by message
	s.outbox.Reset()
	for rest := batch; len(rest) > 0; {
		n := s.runLength(rest)
		runs[s.outbox.Len()] = uint8(n)
		s.addMessage(rest[:n])
		rest = rest[n:]
	}
	fd := s.queued[batch[0]].fd
	for m := 0; m < s.outbox.Len(); {
		n, errno := s.outbox.Send(fd, m)
		for _, run := range runs[m : m+n] {
			s.sent += uint64(run)
			batch = batch[run:]
		}
		if m += n; n > 0 {
			continue
		}
		if errno == unix.EAGAIN && s.Patient {
			s.Patient = awaitRoom(fd) // a dead link must not hold up every datagram in turn
			continue
		}
		if s.adapt(batch[:runs[m]], errno) {
			return batch
		}
		s.failed += uint64(runs[m])
		batch = batch[runs[m]:]
		m++
	}
	return nil
}

// awaitRoom reports false if the send buffer stays full.
func awaitRoom(fd int) bool {
	const patienceMilliseconds = 2000
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, patienceMilliseconds)
	return n > 0 || err == unix.EINTR
}

// runLength returns how many of the first datagrams can go as one message.
func (s *Sender) runLength(batch []uint16) int {
	first := &s.queued[batch[0]]
	refused := first.to.Addr() == s.unsegmented.to.Addr() && first.size >= s.unsegmented.size
	if !s.device.gso || first.to.Port() == 0 || first.size == 0 || refused {
		return 1
	}
	n, most := 1, min(len(batch), maxSegments, maxSegmentBytes/first.size)
	for n < most && s.queued[batch[n]].size == first.size && s.queued[batch[n]].path == first.path {
		n++
	}
	return n
}

func (s *Sender) addMessage(run []uint16) {
	first := &s.queued[run[0]]
	s.outbox.Start(first.from, first.to, first.link)
	for _, i := range run {
		s.outbox.Append(mem.AddrOf(&s.data)+uintptr(s.queued[i].at), first.size)
	}
	if len(run) > 1 {
		s.outbox.Segment(first.size)
	}
}

// adapt reports whether a message that was refused may pass in a changed form.
func (s *Sender) adapt(run []uint16, errno unix.Errno) bool {
	first := &s.queued[run[0]]
	switch {
	case len(run) > 1 && (errno == unix.EINVAL || errno == unix.EMSGSIZE || errno == unix.EIO):
		// Segments must fit the MTU, and some devices and IPsec take none.
		s.unsegmented = *first
		return true
	case (errno == unix.EINVAL || errno == unix.ENETUNREACH) && isBroadcast(first.from):
		// The answer to a broadcast comes from an address of the host's.
		for _, i := range run {
			s.queued[i].from = netip.Addr{}
		}
		return true
	}
	return false
}
