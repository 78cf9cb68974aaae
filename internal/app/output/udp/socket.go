package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/hw/mem"
)

// stallTimeout is how long a socket may send nothing before its destination counts
// as dead. It allows for one lost ARP request, and is less than the three seconds
// after which the kernel discards what it holds.
const stallTimeout = 2 * time.Second

// A socket sends to one destination. It is not connected, so it opens without a
// route and follows the host's addresses. It must be pinned while in use.
type socket struct {
	fd      int
	to      netip.AddrPort
	link    int
	isLocal bool

	batch  mmsg.Batch
	query  unix.Msghdr
	report struct {
		unix.Cmsghdr
		unix.SockExtendedErr
		_ unix.RawSockaddrInet6
	}
}

func openSocket(to netip.AddrPort, link int, c *config) (_ *socket, err error) {
	k := &socket{to: to, link: link}
	family, kind := unix.AF_INET6, unix.SOCK_DGRAM
	if to.Addr().Is4() {
		family = unix.AF_INET
	}
	if c.keepSource {
		kind = unix.SOCK_RAW
	}
	k.fd, err = unix.Socket(family, kind|unix.SOCK_CLOEXEC, unix.IPPROTO_UDP)
	if c.keepSource && errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("keep-source needs CAP_NET_RAW: %w; run as root, or grant it with setcap cap_net_raw+ep or AmbientCapabilities=", err)
	} else if err != nil {
		return nil, fmt.Errorf("opening a socket: %w", err)
	}
	if err := k.configure(c); err != nil {
		return nil, errors.Join(fmt.Errorf("setting up the socket: %w", err), k.close())
	}
	return k, nil
}

func (k *socket) configure(c *config) (err error) {
	// set takes an option's numbers for IPv4 and for IPv6.
	set := func(option4, option6, value int) {
		if k.to.Addr().Is4() {
			err = errors.Join(err, unix.SetsockoptInt(k.fd, unix.SOL_IP, option4, value))
		} else {
			err = errors.Join(err, unix.SetsockoptInt(k.fd, unix.SOL_IPV6, option6, value))
		}
	}
	set(unix.IP_RECVERR, unix.IPV6_RECVERR, 1)
	if c.ttl != defaultTTL && k.to.Addr().IsMulticast() {
		set(unix.IP_MULTICAST_TTL, unix.IPV6_MULTICAST_HOPS, c.ttl)
	} else if c.ttl != defaultTTL {
		set(unix.IP_TTL, unix.IPV6_UNICAST_HOPS, c.ttl)
	}
	if c.link != "" {
		err = errors.Join(err, unix.BindToDevice(k.fd, c.link))
	}
	if !c.keepSource {
		k.batch.GSO = mmsg.CanSegment(k.fd)
		return err
	}
	set(unix.IP_TRANSPARENT, unix.IPV6_TRANSPARENT, 1)
	// The kernel copies each incoming datagram for every raw socket that matches
	// it. None is addressed to the dummy address of RFC 7600, or to the discard
	// prefix of RFC 6666.
	var nowhere unix.Sockaddr = &unix.SockaddrInet6{Addr: [16]byte{0: 1}}
	if k.to.Addr().Is4() {
		nowhere = &unix.SockaddrInet4{Addr: [4]byte{192, 0, 0, 8}}
	}
	return errors.Join(err, unix.Bind(k.fd, nowhere))
}

// nextReport returns the next error that ICMP has reported, or 0.
func (k *socket) nextReport() unix.Errno {
	for room := mem.BytesOf(&k.report); ; {
		k.query = unix.Msghdr{Control: &room[0], Controllen: uint64(len(room))}
		_, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(k.fd), mem.AddrOf(&k.query), unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
		if errno != 0 {
			return 0
		}
		if k.report.Origin != unix.SO_EE_ORIGIN_LOCAL { // those repeat what a send returned
			return unix.Errno(k.report.Errno)
		}
	}
}

// unsent returns the memory of the datagrams that have not left the host.
func (k *socket) unsent() int {
	n, _ := unix.IoctlGetInt(k.fd, unix.SIOCOUTQ) // it fails only for a closed socket
	return n
}

// drain waits until every datagram has left, and reports false if they stop leaving.
func (k *socket) drain() bool {
	for held := k.unsent(); held > 0; held = k.unsent() {
		if !k.waitBelow(held) {
			return false
		}
	}
	return true
}

// waitForRoom waits until some datagram has left. Polling would not do: a full
// queueing discipline leaves the socket writable.
func (k *socket) waitForRoom() bool { return k.waitBelow(max(k.unsent(), 1)) }

func (k *socket) waitBelow(held int) bool {
	start := time.Now()
	for k.unsent() >= held {
		waited := time.Since(start)
		if waited > stallTimeout {
			return false
		}
		// The runtime's timers would round this up to a millisecond.
		pause := unix.NsecToTimespec(int64(min(10*time.Microsecond+waited/2, 20*time.Millisecond)))
		_ = unix.Nanosleep(&pause, nil) // an interrupted pause does as well
	}
	return true
}

func (k *socket) close() error { return unix.Close(k.fd) }
