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

// A Set is the claims of one engine on one interface.
type Set struct {
	prefix string
	held   map[string]int
}

// NewSet returns an empty set.
func NewSet(linkName string) *Set {
	return &Set{prefix: "@millrace/" + linkName + "/", held: map[string]int{}}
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

// Add claims the traffic of those rules that the set does not yet cover.
func (s *Set) Add(rules []flow.Rule) error {
	for _, r := range rules {
		tunnel, name := s.name(r)
		if _, ok := s.held[name]; ok {
			continue
		}
		// Binding before looking means that, of two at once, at least one sees the other.
		fd, err := withSocket(name, unix.Bind)
		if err == nil && s.contested(tunnel, name) {
			unix.Close(fd)
			err = unix.EADDRINUSE
		}
		if errors.Is(err, unix.EADDRINUSE) {
			return fmt.Errorf("%v is %w by another millrace on this interface; stop it first (ss -xap | grep @millrace names it)", r, host.ErrInUse)
		} else if err != nil {
			return fmt.Errorf("claiming %v: %w", r, err)
		}
		s.held[name] = fd
	}
	return nil
}

// contested reports whether another engine claims all of what name is part of,
// or part of what name is all of.
func (s *Set) contested(tunnel, name string) bool {
	if whole := tunnel + everyPort; name != whole {
		if _, ours := s.held[whole]; ours {
			return false
		}
		fd, err := withSocket(whole, unix.Connect)
		if err == nil {
			unix.Close(fd)
		}
		return err == nil
	}
	table, _ := os.ReadFile("/proc/thread-self/net/unix")
	for other := range strings.FieldsSeq(string(table)) {
		if _, ours := s.held[other]; !ours && other != name && strings.HasPrefix(other, tunnel) {
			return true
		}
	}
	return false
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

// Retain gives up every claim that none of the rules needs.
func (s *Set) Retain(rules []flow.Rule) {
	needed := make(map[string]bool, len(rules))
	for _, r := range rules {
		_, name := s.name(r)
		needed[name] = true
	}
	for name, fd := range s.held {
		if !needed[name] {
			unix.Close(fd)
			delete(s.held, name)
		}
	}
}
