//go:build linux

package route

import (
	"errors"
	"sync/atomic"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
)

// A neighbour mirrors an entry of the kernel's neighbour table.
type neighbour struct {
	mac   atomic.Pointer[[6]byte] // nil while unresolved
	dead  atomic.Bool             // resolving has failed since it last had a MAC
	used  atomic.Bool             // since the last tick
	nudge atomic.Bool             // the kernel should send one datagram

	// The rest belongs to the holder of Router.mu.
	hop     host.Neighbour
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
func (r *Router) neighbourAt(hop host.Neighbour) *neighbour {
	n := r.neighbours[hop]
	if n == nil {
		n = &neighbour{hop: hop}
		r.neighbours[hop] = n
		r.readNeighbour(n)
	}
	n.sweep = r.sweeps
	return n
}

func neighbourRequest(h host.Neighbour, flags uint8) (*rtnetlink.NeighMessage, rtnl.Attrs) {
	return &rtnetlink.NeighMessage{Family: uint16(rtnl.FamilyOf(h.Addr)), Index: uint32(h.Link), Flags: flags}, rtnl.Attrs{unix.NDA_DST: h.Addr.AsSlice()}
}

// readNeighbour updates a mirror, and returns the entry's state.
func (r *Router) readNeighbour(n *neighbour) (state uint16) {
	head, query := neighbourRequest(n.hop, 0)
	var m rtnetlink.NeighMessage
	var mac *[6]byte
	reply, err := rtnl.Get(r.conn, unix.RTM_GETNEIGH, head, query)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		r.neighboursStale.Store(true) // the next sweep asks again
	}
	if err == nil && m.UnmarshalBinary(reply) == nil && m.State&validStates != 0 && m.Attributes != nil && len(m.Attributes.LLAddress) == 6 {
		mac = (*[6]byte)(m.Attributes.LLAddress)
	}
	// Another party keeps up an entry that has these flags, and NTF_USE would clear them.
	kept := m.Flags&unix.NTF_EXT_LEARNED != 0 || rtnl.ParseAttrs(reply, unix.SizeofNdMsg).U32(ndaFlagsExt) != 0
	n.settled = m.State&settledStates != 0 || kept
	if old := n.mac.Swap(mac); (old == nil) != (mac == nil) || mac != nil && *old != *mac {
		r.epoch.Add(1)
	}
	if dead := mac == nil && (m.State == unix.NUD_FAILED || n.dead.Load()); n.dead.Swap(dead) != dead {
		r.epoch.Add(1)
	}
	return m.State
}

// useNeighbour has the kernel resolve or confirm an entry, as its own traffic
// would. It reports false if the kernel refuses, as it does without CAP_NET_ADMIN.
func (r *Router) useNeighbour(n *neighbour) (allowed bool) {
	// Read first: NTF_USE would also turn a permanent entry into an ordinary one.
	if state := r.readNeighbour(n); n.settled || state&probingStates != 0 {
		return true
	}
	head, query := neighbourRequest(n.hop, unix.NTF_USE)
	_, err := rtnl.Execute(r.conn, unix.RTM_NEWNEIGH, netlink.Create|netlink.Acknowledge, head, query)
	return err == nil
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

// neighboursChanged rereads the entries that changed, or all if that is nil. It
// does not copy a notification, which may be older than the mirror.
func (r *Router) neighboursChanged(changed []host.Neighbour) {
	if changed == nil {
		r.neighboursStale.Store(true)
		r.wake()
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, hop := range changed {
		if n := r.neighbours[hop]; n != nil {
			r.readNeighbour(n)
		}
	}
}

// solicit makes the kernel resolve a next hop with no privilege, by sending an
// empty datagram to its discard port.
func solicit(h host.Neighbour) error {
	const discardPort = 9
	fd, err := unix.Socket(int(rtnl.FamilyOf(h.Addr)), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, h.Link); err != nil {
		return err
	}
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: h.Addr.As16(), Port: discardPort}
	if h.Addr.Is4() {
		to = &unix.SockaddrInet4{Addr: h.Addr.As4(), Port: discardPort}
	}
	return unix.Sendto(fd, nil, unix.MSG_DONTROUTE|unix.MSG_DONTWAIT, to)
}
