package route

import (
	"errors"
	"net/netip"
	"sync/atomic"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A nextHop names an entry of the kernel's neighbour table.
type nextHop struct {
	link uint32
	addr netip.Addr
}

// A neighbour mirrors that entry.
type neighbour struct {
	mac   atomic.Pointer[[6]byte] // nil while unresolved
	used  atomic.Bool             // since the last tick
	nudge atomic.Bool             // the kernel should send one datagram

	// The rest belongs to the holder of Router.mu.
	hop     nextHop
	settled bool // the kernel needs no sign that it is in use
	sweep   int  // the last in which a path led here
}

const (
	settledStates = unix.NUD_REACHABLE | unix.NUD_PERMANENT | unix.NUD_NOARP
	probingStates = unix.NUD_INCOMPLETE | unix.NUD_DELAY | unix.NUD_PROBE
	validStates   = settledStates | unix.NUD_STALE | unix.NUD_DELAY | unix.NUD_PROBE
	ndaFlagsExt   = 15 // NDA_FLAGS_EXT of linux/neighbour.h
)

// neighbourAt returns the mirror of an entry, and makes it if need be.
func (r *Router) neighbourAt(hop nextHop) *neighbour {
	n := r.neighbours[hop]
	if n == nil {
		n = &neighbour{hop: hop}
		r.neighbours[hop] = n
		r.readNeighbour(n)
	}
	n.sweep = r.sweeps
	return n
}

func (h nextHop) request(flags uint8) (*rtnetlink.NeighMessage, attrs) {
	return &rtnetlink.NeighMessage{Family: uint16(familyOf(h.addr)), Index: h.link, Flags: flags}, attrs{unix.NDA_DST: h.addr.AsSlice()}
}

// readNeighbour updates a mirror, and returns the entry's state.
func (r *Router) readNeighbour(n *neighbour) (state uint16) {
	head, query := n.hop.request(0)
	var m rtnetlink.NeighMessage
	var mac *[6]byte
	reply, err := get(r.conn, unix.RTM_GETNEIGH, head, query)
	if err == nil && m.UnmarshalBinary(reply) == nil && m.State&validStates != 0 && m.Attributes != nil && len(m.Attributes.LLAddress) == 6 {
		mac = (*[6]byte)(m.Attributes.LLAddress)
	}
	// Another party keeps up an entry that has these flags, and NTF_USE would clear them.
	kept := m.Flags&unix.NTF_EXT_LEARNED != 0 || parseAttrs(reply, unix.SizeofNdMsg).u32(ndaFlagsExt) != 0
	n.settled = m.State&settledStates != 0 || kept
	if old := n.mac.Swap(mac); (old == nil) != (mac == nil) || mac != nil && *old != *mac {
		r.epoch.Add(1)
	}
	return m.State
}

// useNeighbour has the kernel resolve or confirm an entry, as its own traffic
// would. It reports false if that takes a privilege that the process lacks.
func (r *Router) useNeighbour(n *neighbour) (allowed bool) {
	// Read first: NTF_USE would also turn a permanent entry into an ordinary one.
	if state := r.readNeighbour(n); n.settled || state&probingStates != 0 {
		return true
	}
	head, query := n.hop.request(unix.NTF_USE)
	_, err := execute(r.conn, unix.RTM_NEWNEIGH, netlink.Create|netlink.Acknowledge, head, query)
	return !errors.Is(err, unix.EPERM)
}

// tendNeighbours keeps fresh the entries that tiles have used.
func (r *Router) tendNeighbours() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, n := range r.neighbours {
		if n.used.Swap(false) && !n.settled && !r.useNeighbour(n) {
			n.nudge.Store(true)
		}
	}
}

// neighbourChanged rereads the entry that a notification names, since the
// notification may be older than the mirror.
func (r *Router) neighbourChanged(notification []byte) {
	var m rtnetlink.NeighMessage
	if m.UnmarshalBinary(notification) != nil || m.Attributes == nil {
		return
	}
	addr, _ := netip.AddrFromSlice(m.Attributes.Address)
	r.mu.Lock()
	defer r.mu.Unlock()
	if n := r.neighbours[nextHop{m.Index, addr}]; n != nil {
		r.readNeighbour(n)
	}
}

// knock makes the kernel resolve a next hop with no privilege, by sending an
// empty datagram to its discard port.
func (h nextHop) knock() error {
	const discardPort = 9
	fd, err := unix.Socket(int(familyOf(h.addr)), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, int(h.link)); err != nil {
		return err
	}
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: h.addr.As16(), Port: discardPort}
	if h.addr.Is4() {
		to = &unix.SockaddrInet4{Addr: h.addr.As4(), Port: discardPort}
	}
	return unix.Sendto(fd, nil, unix.MSG_DONTROUTE|unix.MSG_DONTWAIT, to)
}
