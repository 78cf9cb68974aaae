package socket

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// A detail says how much the kernel tells of each datagram. Each fact costs a
// control message a packet, so none is asked for until it is wanted.
type detail int

const (
	addressesOnly detail = iota
	withClass
	withEverything
)

// AskForTrafficClass gives made-up headers each datagram's true DSCP and ECN from now on.
func (d *Device) AskForTrafficClass() error { return d.askFor(withClass) }

// AskForMetadata implements [backend.MetadataSockets].
func (d *Device) AskForMetadata() error { return d.askFor(withEverything) }

func (d *Device) askFor(wanted detail) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.detail >= wanted {
		return nil
	}
	for _, e := range d.endpoints {
		for _, s := range e.sockets {
			err = errors.Join(err, s.askFor(wanted))
		}
	}
	if err == nil {
		d.detail = wanted
	}
	return err
}

func (s *socket) askFor(wanted detail) error {
	if wanted == addressesOnly {
		return nil
	}
	level, class, ttl := unix.SOL_IP, unix.IP_RECVTOS, unix.IP_RECVTTL
	if s.addr.Is6() {
		level, class, ttl = unix.SOL_IPV6, unix.IPV6_RECVTCLASS, unix.IPV6_RECVHOPLIMIT
	}
	err := enable(s.fd, level, class)
	if wanted == withEverything {
		err = errors.Join(err, enable(s.fd, level, ttl), enable(s.fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS), s.askForArrival())
	}
	if err != nil {
		return fmt.Errorf("asking for the metadata of packets for %v: %w", s.binding, err)
	}
	return nil
}
