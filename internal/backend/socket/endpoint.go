package socket

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

// An endpoint is the sockets that share a binding. Tiles read the first group
// of fields, which never change once it is published.
type endpoint struct {
	binding
	group   bool // multicast or broadcast
	zone    int  // the link of a link-local IPv6 address
	sockets []*socket

	rules    []flow.Rule // the last that it served
	joined   []int       // links
	reserved bool
}

// A portMap holds the UDP endpoints by port.
type portMap map[uint16][]*endpoint

func (d *Device) publish() {
	ports := portMap{}
	for b, e := range d.endpoints {
		if !b.gre {
			ports[b.port] = append(ports[b.port], e)
		}
	}
	d.ports.Store(&ports)
}

// openEndpoint binds sockets to b, or for UDP port 0 to a free port.
func (d *Device) openEndpoint(b binding, vlan uint16) (e *endpoint, err error) {
	e = &endpoint{binding: b, group: b.addr.IsMulticast() || b.specific() && isBroadcast(b.addr)}
	if needsZone(b.addr) {
		if e.zone, err = d.linkFor(b.addr, vlan); err != nil {
			return nil, err
		}
	}
	queues := d.queues
	if b.gre || e.group { // every socket would get a copy of each packet
		queues = queues[len(d.endpoints)%len(queues):][:1]
	}
	// SO_REUSEADDR, set for the moment, hides our own sockets from the kernel's
	// check for clashes, and leaves other programs' in view.
	var beside []*socket
	if b.port != 0 {
		for o, other := range d.endpoints {
			if o.port == b.port && b.clashes(o) {
				beside = append(beside, other.sockets...)
			}
		}
	}
	shareAddress(beside, 1)
	for _, q := range queues {
		if err = d.addSocket(e, q, len(beside) > 0); err != nil {
			break
		}
	}
	if len(beside) > 0 {
		shareAddress(slices.Concat(beside, e.sockets), 0)
	}
	if err != nil {
		d.remove([]*endpoint{e})
		return nil, fmt.Errorf("%v: %w", b, err)
	}
	d.endpoints[e.binding] = e
	return e, nil
}

func shareAddress(sockets []*socket, on int) {
	for _, s := range sockets {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, on) // cannot fail on an open socket
	}
}

func (d *Device) addSocket(e *endpoint, q *queue, beside bool) error {
	kind := unix.SOCK_DGRAM
	if e.gre {
		kind = unix.SOCK_RAW
	}
	fd, err := d.newSocket(e.addr.Is6(), kind)
	if err != nil {
		return err
	}
	s := &socket{endpoint: e, fd: fd, first: len(e.sockets) == 0, queue: q}
	e.sockets = append(e.sockets, s)
	setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, d.opts.ReceiveBuffer)
	if !e.specific() {
		err = s.askForArrival()
	} else if w := d.endpoints[e.wildcard()]; w != nil && w.sockets[0].admitting && !e.addr.IsMulticast() {
		err = s.admit(true) // from the moment it is bound, it gets the wildcard's packets
	}
	if err == nil && !e.gre {
		err = s.bind(beside, d.opts.GRO)
	}
	if err != nil {
		return err
	}
	return q.watch(s)
}

// askForArrival has each packet come with its destination and interface.
func (s *socket) askForArrival() error {
	if s.addr.Is6() {
		return enable(s.fd, unix.SOL_IPV6, unix.IPV6_RECVPKTINFO)
	}
	return enable(s.fd, unix.SOL_IP, unix.IP_PKTINFO)
}

// bind binds an endpoint's first socket without SO_REUSEPORT, so that it fails
// if anyone has the port. Only then is the port shared with the other tiles.
func (s *socket) bind(beside, gro bool) error {
	level, everyGroup := unix.SOL_IP, unix.IP_MULTICAST_ALL
	var name unix.Sockaddr
	if s.addr.Is6() {
		level, everyGroup = unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL
		name = &unix.SockaddrInet6{Addr: s.addr.As16(), Port: int(s.port), ZoneId: uint32(s.zone)}
	} else {
		name = &unix.SockaddrInet4{Addr: s.addr.As4(), Port: int(s.port)}
	}
	err := unix.SetsockoptInt(s.fd, level, everyGroup, 0)
	if s.specific() {
		err = errors.Join(err, enable(s.fd, unix.SOL_IP, unix.IP_FREEBIND))
	}
	if gro {
		err = errors.Join(err, enable(s.fd, unix.SOL_UDP, unix.UDP_GRO))
	}
	if beside {
		err = errors.Join(err, enable(s.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR))
	}
	if !s.first {
		err = errors.Join(err, enable(s.sockets[0].fd, unix.SOL_SOCKET, unix.SO_REUSEPORT), enable(s.fd, unix.SOL_SOCKET, unix.SO_REUSEPORT))
	}
	if err != nil {
		return fmt.Errorf("setting up a socket: %w", err)
	}
	switch err := unix.Bind(s.fd, name); {
	case err == unix.EADDRINUSE:
		return fmt.Errorf("%w: %w; ss -ulpn 'sport = %d' shows who has it", host.ErrInUse, err, s.port)
	case err == unix.EACCES && s.port < 1024:
		return fmt.Errorf("%w; a port under 1024 needs root or CAP_NET_BIND_SERVICE", err)
	case err != nil:
		return fmt.Errorf("binding: %w", err)
	case s.port == 0:
		return s.learnPort()
	}
	return nil
}

func (s *socket) learnPort() error {
	name, err := unix.Getsockname(s.fd)
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		s.port = uint16(name.Port)
	case *unix.SockaddrInet6:
		s.port = uint16(name.Port)
	}
	return err
}

// join makes e a member of its multicast group on a link; 0 lets the routing table choose.
func (e *endpoint) join(link int) (err error) {
	switch fd := e.sockets[0].fd; {
	case slices.Contains(e.joined, link):
		return nil
	case e.zone != 0 && e.zone != link:
		err = errors.New("a link-local group and port can be taken on only one interface")
	case e.addr.Is6():
		err = unix.SetsockoptIPv6Mreq(fd, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: e.addr.As16(), Interface: uint32(link)})
	default:
		err = unix.SetsockoptIPMreqn(fd, unix.SOL_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: e.addr.As4(), Ifindex: int32(link)})
	}
	switch err {
	case nil, unix.EADDRINUSE: // the routing table had chosen the same link
		e.joined = append(e.joined, link)
		return nil
	case unix.ENODEV:
		return fmt.Errorf("joining %v: %w; name an interface, or add a route for the group", e.addr, err)
	}
	return fmt.Errorf("joining %v: %w", e.addr, err)
}

func needsZone(a netip.Addr) bool {
	return a.Is6() && (a.IsLinkLocalUnicast() || a.IsLinkLocalMulticast() || a.IsInterfaceLocalMulticast())
}
