//go:build linux

package host

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

const linkGroups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR

// groups has the rtnetlink groups of each topic.
var groups = map[Topic]uint32{
	Links: linkGroups,
	// IPv4 routes go unannounced when their link goes down or loses an address.
	Routes: linkGroups | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		unix.RTMGRP_IPV4_RULE | 1<<(unix.RTNLGRP_IPV6_RULE-1) | 1<<(unix.RTNLGRP_NEXTHOP-1),
	Neighbours: unix.RTMGRP_NEIGH,
	Qdiscs:     unix.RTMGRP_TC,
}

// Polling finds what the kernel does not announce: a sysctl, or a queue count
// that changes other than through ethtool. Between these bounds, it takes a
// thousandth of a core's time.
const fastestPoll, slowestPoll = 5 * time.Second, time.Minute

// A watcher passes on the kernel's notifications about one topic. Each topic
// has its own socket, so that a flood of routes cannot crowd out a link.
type watcher struct {
	topic   Topic
	notify  func(Change)
	conns   []*netlink.Conn
	closed  atomic.Bool
	readers sync.WaitGroup

	// These serve the topic Links.
	current  atomic.Bool  // no notification has been taken since the links were last read
	ended    atomic.Bool  // a socket is no longer read
	readTime atomic.Int64 // how long that reading took
}

// Watch implements [Source].
func (Linux) Watch(topic Topic, notify func(Change)) (io.Closer, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups[topic]})
	if err != nil {
		return nil, err
	}
	w := &watcher{topic: topic, notify: notify}
	if topic == Links {
		ethtool, err := dialEthtoolMonitor()
		switch {
		case err == nil:
			w.start(ethtool, false)
		case !rtnl.Unavailable(err): // where it is unavailable, polling finds the same changes
			return nil, errors.Join(fmt.Errorf("joining ethtool's monitor: %w", err), conn.Close())
		}
	}
	w.start(conn, topic == Links)
	return w, nil
}

// dialEthtoolMonitor returns a socket that hears of ethtool -L, as rtnetlink does not.
func dialEthtoolMonitor() (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_GENERIC, nil)
	if err != nil {
		return nil, err
	}
	family, err := rtnl.FindFamily(conn, unix.ETHTOOL_GENL_NAME)
	if err == nil {
		err = conn.JoinGroup(family.Groups[unix.ETHTOOL_MCGRP_MONITOR_NAME])
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (w *watcher) start(conn *netlink.Conn, poll bool) {
	w.conns = append(w.conns, conn)
	w.readers.Go(func() {
		err := w.read(conn, poll)
		w.ended.Store(true)
		if !w.closed.Load() {
			w.notify(Change{Topics: Failures, Err: err})
		}
	})
}

// read passes on notifications until the socket fails or is closed.
func (w *watcher) read(conn *netlink.Conn, poll bool) error {
	for {
		if poll {
			interval := min(max(1000*time.Duration(w.readTime.Load()), fastestPoll), slowestPoll)
			if err := conn.SetReadDeadline(time.Now().Add(interval)); err != nil {
				return err
			}
		}
		messages, err := w.receive(conn)
		// ENOBUFS says that notifications were lost. With no messages, anything may have changed.
		if err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		change := Change{Topics: w.topic}
		if w.topic == Neighbours {
			change.Neighbours = parseNeighbours(messages)
		}
		w.notify(change)
	}
}

// receive clears current before it takes a notification about links, so that
// unchanged always sees either the one or the other.
func (w *watcher) receive(conn *netlink.Conn) ([]netlink.Message, error) {
	if w.topic == Links {
		raw, err := conn.SyscallConn()
		if err != nil {
			return nil, err
		}
		if err := raw.Read(readable); err != nil {
			return nil, err
		}
		w.current.Store(false)
	}
	return conn.Receive()
}

// unchanged reports whether the kernel has announced nothing since current was
// set. The kernel queues a notification before the call that caused it returns.
func (w *watcher) unchanged() bool {
	for _, conn := range w.conns {
		waiting := true
		raw, err := conn.SyscallConn()
		if err == nil {
			err = raw.Control(func(fd uintptr) { waiting = readable(fd) })
		}
		if err != nil || waiting {
			return false
		}
	}
	return w.current.Load() && !w.ended.Load()
}

// readable reports whether a read would return at once. In doubt it says yes.
func readable(fd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n != 0
		}
	}
}

// parseNeighbours reads the struct ndmsg and the address of each message.
func parseNeighbours(messages []netlink.Message) []Neighbour {
	var neighbours []Neighbour
	for _, m := range messages {
		if len(m.Data) < unix.SizeofNdMsg {
			return nil
		}
		addr := rtnl.ParseAttrs(m.Data, unix.SizeofNdMsg).Addr(unix.NDA_DST)
		neighbours = append(neighbours, Neighbour{Link: int(native.Uint32(m.Data[4:])), Addr: addr})
	}
	return neighbours
}

func (w *watcher) Close() (err error) {
	w.closed.Store(true)
	for _, conn := range w.conns {
		err = errors.Join(err, conn.Close())
	}
	w.readers.Wait()
	return err
}

func (w *watcher) beginReading() (end func(error)) {
	w.current.Store(true) // first, so that a change during the reading clears it
	start := time.Now()
	return func(err error) {
		w.readTime.Store(int64(time.Since(start)))
		if err != nil {
			w.current.Store(false)
		}
	}
}
