package socket

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

// BindFree is Bind for a rule with no port. It returns the rule with a free one.
func (d *Device) BindFree(rule flow.Rule) (flow.Rule, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// A port that is free on IPv4 may be taken on IPv6, or a moment later.
	const attempts = 32
	for range attempts {
		number, err := freePort()
		if err != nil {
			return rule, err
		}
		if d.ports[binding{addr: unspecified(true), port: number}] != nil {
			continue
		}
		rule.Port = number
		if err := d.bind([]flow.Rule{rule}); !errors.Is(err, host.ErrInUse) {
			return rule, err
		}
	}
	return rule, fmt.Errorf("finding a free port: %d in a row were %w; widen net.ipv4.ip_local_port_range", attempts, host.ErrInUse)
}

// freePort has the kernel pick a port that no IPv4 socket has.
func freePort() (uint16, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, socketError(err, unix.SOCK_DGRAM)
	}
	defer unix.Close(fd)
	if err := unix.Bind(fd, &unix.SockaddrInet4{}); err != nil {
		return 0, fmt.Errorf("finding a free port: %w; widen net.ipv4.ip_local_port_range", err)
	}
	name, err := unix.Getsockname(fd)
	if err != nil {
		return 0, fmt.Errorf("finding a free port: %w", err)
	}
	return uint16(name.(*unix.SockaddrInet4).Port), nil
}
