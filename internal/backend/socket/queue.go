package socket

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// What the kernel charges to a receive buffer for a packet, besides its data.
const (
	leastCharge = 512 // sk_buff and skb_shared_info alone take more
	usualCharge = 832
)

// maxCoalesced is the kernel's UDP_MAX_SEGMENTS.
const maxCoalesced = 128

// A queue is all of one tile's sockets, and implements [backend.Queue]. Each
// Poll reads one socket, and the ready ones take turns.
type queue struct {
	*reader
	pool      *mem.Pool
	epoll     int
	companion bool
	signalled atomic.Bool // a companion's sockets may have data
	capacity  atomic.Int64

	// mu is held for system calls on the sockets, and never beyond a method.
	mu      sync.Mutex
	sockets map[int32]*socket
	ready   []unix.EpollEvent // those of events that have yet to be read
	events  [64]unix.EpollEvent
}

func (d *Device) openQueue() (err error) {
	q := &queue{companion: d.opts.Companion, sockets: map[int32]*socket{}}
	if q.reader, err = d.newReader(); err != nil {
		return err
	}
	region, err := mem.Map(sparse{}, slotSize*max(1, d.cfg.Spares))
	if err != nil {
		return err
	}
	q.pool = mem.NewPool(region, slotSize, 0, d.cfg.Spares)
	d.resources.Push(q.pool.Close)
	if q.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return fmt.Errorf("making an epoll descriptor: %w", err)
	}
	d.queues = append(d.queues, q)
	if q.companion {
		return q.startSignalling()
	}
	d.resources.Push(func() error { return unix.Close(q.epoll) })
	return nil
}

// startSignalling has the runtime's poller watch the sockets for the tile.
func (q *queue) startSignalling() error {
	if err := unix.SetNonblock(q.epoll, true); err != nil {
		unix.Close(q.epoll)
		return fmt.Errorf("making an epoll descriptor: %w", err)
	}
	file := os.NewFile(uintptr(q.epoll), "sockets")
	var running sync.WaitGroup
	q.device.resources.Push(func() error {
		defer running.Wait()
		return file.Close()
	})
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	running.Go(func() {
		_ = conn.Read(func(uintptr) bool { // ends when the file closes
			q.signalled.Store(true)
			return false
		})
	})
	return nil
}

func (q *queue) watch(s *socket) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := unix.EpollCtl(q.epoll, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(s.fd)}); err != nil {
		return fmt.Errorf("watching a socket: %w", err)
	}
	q.sockets[int32(s.fd)] = s
	q.capacity.Store(int64(len(q.sockets) * q.device.socketCapacity()))
	return nil
}

// forget returns once the tile has stopped using s.
func (q *queue) forget(s *socket) {
	q.mu.Lock()
	defer q.mu.Unlock()
	_ = unix.EpollCtl(q.epoll, unix.EPOLL_CTL_DEL, s.fd, nil) // it may never have been added
	delete(q.sockets, int32(s.fd))
	q.ready = nil
	q.capacity.Store(int64(len(q.sockets) * q.device.socketCapacity()))
}

// socketCapacity bounds the packets in a socket, which may overdraw by one.
func (d *Device) socketCapacity() int {
	n := 2*d.granted/leastCharge + 1
	if d.opts.GRO {
		n *= maxCoalesced
	}
	return n
}

// Poll implements [backend.Queue].
func (q *queue) Poll(b *backend.Burst) int {
	if q.companion && !q.signalled.Load() && !q.pending() {
		return 0
	}
	// A read can yield nothing: other programs' GRE, or a bad checksum.
	const maxReads = 256
	for range maxReads {
		if !q.pending() && !q.readNext() {
			break
		}
		if n := q.take(b); n > 0 {
			return n
		}
	}
	return 0
}

// readNext reads the next ready socket, if there is one.
func (q *queue) readNext() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.ready) == 0 {
		q.ready = q.findReady()
		if len(q.ready) == 0 {
			return false
		}
	}
	s := q.sockets[q.ready[0].Fd]
	q.read(s)
	// A socket with a backlog has a longer turn, which saves asking epoll.
	const readsPerTurn = 8
	s.reads++
	if q.count < mmsg.InboxSize || s.reads%readsPerTurn == 0 {
		q.ready = q.ready[1:]
	}
	if s.reads%4096 == 0 {
		s.dropped() // lest the kernel's counter lap us while nobody asks for it
	}
	return true
}

func (q *queue) findReady() []unix.EpollEvent {
	if !q.companion {
		return mmsg.Ready(q.epoll, q.events[:])
	}
	q.signalled.Store(false) // first, so that a later packet's signal stands
	ready := mmsg.Ready(q.epoll, q.events[:])
	if len(ready) > 0 {
		q.signalled.Store(true)
	}
	return ready
}

// Recycle implements [backend.Queue]. The next read overwrites the slots.
func (q *queue) Recycle() {}

// Keep implements [backend.Queue] by copying the packet into a spare frame.
func (q *queue) Keep(h *backend.Held) bool {
	frame, ok := q.pool.Spare()
	if !ok {
		return false
	}
	d, room := &h.Desc, mem.Slice[byte](frame, slotSize)[packet.LinkSize:]
	link := d.Link()
	head := copy(room, d.Head())
	copy(room[head:], d.Tail())
	d.Frame, d.PayloadAt = mem.Addr(room), uint32(head)
	d.SetLink(link)
	if d.Encap == packet.Plain && !sizedFor(room[:head], d) {
		header.ResizeReceived(room[:head], int(d.PayloadLen)) // the last of a coalesced run may be shorter
	}
	h.Pool, h.Ticket = q.pool, q.pool.Hold(frame)
	return true
}

// sizedFor reports whether the UDP header at the end of head has d's length.
func sizedFor(head []byte, d *packet.Desc) bool {
	return be.Uint16(head[d.UDPAt+4:]) == packet.UDPSize+d.PayloadLen
}

// UnixNano implements [backend.Queue]. Stamps are 0 until AskForMetadata.
func (q *queue) UnixNano(stamp uint64) int64 {
	if stamp == 0 {
		return backend.NoTime
	}
	return int64(stamp)
}

// Arm implements [backend.Queue].
func (q *queue) Arm() int { return q.epoll }

// Woken implements [backend.Queue].
func (q *queue) Woken() {
	if q.companion {
		q.signalled.Store(true)
	}
}

// Fill implements [backend.Queue]. The kernel tells only bytes, so waiting is an
// estimate from the size of recent packets; size is never too small.
func (q *queue) Fill() (waiting, size int) {
	size = int(q.capacity.Load()) + backend.BurstSize
	if q.pending() {
		waiting = q.count - q.next
		size += waiting * maxCoalesced
	}
	if q.companion && !q.signalled.Load() {
		return waiting, size
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	var events [len(q.events)]unix.EpollEvent
	for _, e := range mmsg.Ready(q.epoll, events[:]) {
		queued, _, _ := mmsg.Memory(int(e.Fd))
		waiting += max(1, int(queued)/(usualCharge+q.recentSize))
	}
	return min(waiting, size), size
}
