// Package claim keeps two engines from steering the same traffic, which a card
// would deliver to both. A bound UDP socket does that for a plain port, but not
// for tunnels or for udp:*.
//
// A claim is a name in the abstract socket namespace, so it needs no file and
// ends with its process.
package claim

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

const everyPort = "*"

// A Set is the claims of one engine on one interface. It is not safe for concurrent use.
type Set struct {
	prefix string
	held   map[string]*claim
	// socketTable lists the abstract sockets of the network namespace.
	socketTable string
}

type claim struct {
	fd    int
	rules int // how many need it
}

// NewSet returns an empty set.
func NewSet(linkName string) *Set {
	return &Set{prefix: "@millrace/" + linkName + "/", held: map[string]*claim{}, socketTable: "/proc/thread-self/net/unix"}
}

func (s *Set) name(r flow.Rule) (tunnel, name string) {
	tunnel = s.prefix + r.Tunnel.String() + "/"
	switch {
	case r.Port == 0:
		return tunnel, tunnel + everyPort
	case r.Tunnel == flow.NoTunnel && r.Addr.IsValid():
		return tunnel, fmt.Sprintf("%s%d/%v", tunnel, r.Port, r.Addr)
	}
	return tunnel, fmt.Sprintf("%s%d", tunnel, r.Port)
}

// Add claims the traffic of all the rules, or of none. A rule that is added
// twice must be removed twice.
func (s *Set) Add(rules []flow.Rule) error {
	for i, r := range rules {
		err := s.add(r)
		if err == nil {
			continue
		}
		s.Remove(rules[:i])
		if errors.Is(err, unix.EADDRINUSE) {
			return fmt.Errorf("%v is %w by another millrace on this interface; stop it first (ss -xap | grep @millrace names it)", r, host.ErrInUse)
		}
		return fmt.Errorf("checking that no other millrace has %v: %w", r, err)
	}
	return nil
}

func (s *Set) add(r flow.Rule) error {
	tunnel, name := s.name(r)
	if c := s.held[name]; c != nil {
		c.rules++
		return nil
	}
	// Binding before looking means that, of two at once, at least one sees the other.
	fd, err := withSocket(name, unix.Bind)
	if err != nil {
		return err
	}
	if name == tunnel+everyPort {
		err = s.checkSinglePorts(tunnel)
	} else {
		err = s.checkEveryPort(tunnel)
	}
	if err != nil {
		unix.Close(fd)
		return err
	}
	s.held[name] = &claim{fd: fd, rules: 1}
	return nil
}

// checkEveryPort returns EADDRINUSE if another engine claims all of a tunnel's ports.
func (s *Set) checkEveryPort(tunnel string) error {
	if s.held[tunnel+everyPort] != nil {
		return nil
	}
	fd, err := withSocket(tunnel+everyPort, unix.Connect)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("connecting to %s: %w", tunnel+everyPort, err)
	}
	unix.Close(fd)
	return unix.EADDRINUSE
}

// checkSinglePorts returns EADDRINUSE if another engine claims one of a tunnel's ports.
func (s *Set) checkSinglePorts(tunnel string) error {
	table, err := os.ReadFile(s.socketTable)
	if err != nil {
		return fmt.Errorf("%w; /proc must be mounted and readable", err)
	}
	for name := range strings.FieldsSeq(string(table)) {
		if strings.HasPrefix(name, tunnel) && name != tunnel+everyPort && s.held[name] == nil {
			return unix.EADDRINUSE
		}
	}
	return nil
}

// Remove undoes Add.
func (s *Set) Remove(rules []flow.Rule) {
	for _, r := range rules {
		_, name := s.name(r)
		c := s.held[name]
		if c == nil {
			continue
		}
		c.rules--
		if c.rules == 0 {
			unix.Close(c.fd)
			delete(s.held, name)
		}
	}
}

// Close gives up every claim.
func (s *Set) Close() {
	for _, c := range s.held {
		unix.Close(c.fd)
	}
	clear(s.held)
}

func withSocket(name string, call func(int, unix.Sockaddr) error) (fd int, err error) {
	if fd, err = unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err != nil {
		return -1, err
	}
	if err = call(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		unix.Close(fd)
	}
	return fd, err
}
