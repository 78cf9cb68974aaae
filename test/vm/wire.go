package main

import (
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"unsafe"

	"github.com/millrace-io/millrace/test/vm/nic"
)

const (
	wireName  = "wire"
	wireSetup = `link set lo up
link set wire address 02:00:00:00:00:01 addrgenmode none txqueuelen 10000
address add 198.18.0.1/24 dev wire
link set wire up
`
)

var guestMAC = [6]byte{2, 0, 0, 0, 0, 2}

// A wire is the far end of the card's cable: a tap device.
type wire struct{ fd int }

func openWire() (*wire, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, l := range links {
		if l.Flags&net.FlagUp != 0 {
			return nil, errors.New("not in a new network namespace; use the run script")
		}
	}
	fd, err := syscall.Open("/dev/net/tun", syscall.O_RDWR|syscall.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening /dev/net/tun: %w", err)
	}
	req := struct {
		name  [16]byte
		flags uint16
		_     [22]byte
	}{flags: syscall.IFF_TAP | syscall.IFF_NO_PI}
	copy(req.name[:], wireName)
	if _, _, errno := syscall.Syscall(syscall.SYS_IOCTL, uintptr(fd), syscall.TUNSETIFF, uintptr(unsafe.Pointer(&req))); errno != 0 {
		return nil, fmt.Errorf("creating the tap device: %w", errno)
	}
	ip := exec.Command("ip", "-batch", "-")
	ip.Stdin = strings.NewReader(wireSetup)
	if out, err := ip.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("configuring the tap device: %w: %s", err, out)
	}
	return &wire{fd}, nil
}

// transmit loses the frame if the peer has taken its end down.
func (w *wire) transmit(frame []byte) { _, _ = syscall.Write(w.fd, frame) }

// feed passes the peer's frames to the card.
func (w *wire) feed(card *nic.Device) {
	buf := make([]byte, 1<<16)
	for {
		if n, err := syscall.Read(w.fd, buf); err == nil {
			card.Receive(buf[:n])
		} else if err != syscall.EINTR {
			return
		}
	}
}
