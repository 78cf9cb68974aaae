package socket

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/wire/packet"
)

// AskForTrafficClass gives made-up headers each datagram's true DSCP and ECN from
// now on. They are otherwise 0, as asking costs a control message a packet.
func (d *Device) AskForTrafficClass() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.wantsClass {
		return nil
	}
	d.wantsClass = true
	for _, e := range d.endpoints {
		for _, s := range e.sockets {
			err = errors.Join(err, s.askForTrafficClass())
		}
	}
	return err
}

func (s *socket) askForTrafficClass() error {
	level, option := unix.SOL_IP, unix.IP_RECVTOS
	if s.addr.Is6() {
		level, option = unix.SOL_IPV6, unix.IPV6_RECVTCLASS
	}
	if err := enable(s.fd, level, option); err != nil {
		return fmt.Errorf("asking for the traffic class of packets for %v: %w", s.binding, err)
	}
	return nil
}

// putTrafficClass takes a made-up IP header that has none.
func putTrafficClass(ip []byte, class uint8) {
	if packet.TypeOfIP(ip) == packet.TypeIPv6 {
		be.PutUint16(ip, 6<<12|uint16(class)<<4)
		return
	}
	ip[1] = class
	sum := uint32(^be.Uint16(ip[10:])) + uint32(class) // RFC 1624
	be.PutUint16(ip[10:], ^uint16(sum+sum>>16))
}
