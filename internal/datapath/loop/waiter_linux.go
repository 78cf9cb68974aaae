package loop

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

var wakeUp = [8]byte{1}

// A waiter blocks a tile until a queue's descriptor is readable, or it is woken.
type waiter struct {
	fds     []unix.PollFd // one for each queue, then event
	timeout unix.Timespec
	wakeUps [8]byte // a local buffer would escape under the race detector

	mu    sync.Mutex // keeps wake from a closed, and perhaps reused, descriptor
	event int
}

func (w *waiter) open() (err error) {
	w.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return err
}

func (w *waiter) close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	fd := w.event
	w.event = -1
	return unix.Close(fd)
}

func (w *waiter) resize(queues int) { w.fds = make([]unix.PollFd, queues+1) }

// watch passes over a negative descriptor.
func (w *waiter) watch(queue, fd int) { w.fds[queue] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN} }

func (w *waiter) wasReadable(queue int) bool { return w.fds[queue].Revents != 0 }

func (w *waiter) wait(limit time.Duration) {
	last := len(w.fds) - 1
	w.watch(last, w.event)
	w.timeout = unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(w.fds, &w.timeout, nil) // a signal is just an early wake-up
	if w.wasReadable(last) {
		_, _ = unix.Read(w.event, w.wakeUps[:])
	}
}

func (w *waiter) wake() {
	w.mu.Lock()
	defer w.mu.Unlock()
	_, _ = unix.Write(w.event, wakeUp[:]) // fails only if it is readable already, or closed
}
