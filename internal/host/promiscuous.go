//go:build linux

package host

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// HoldPromiscuous makes a link promiscuous until Close. The kernel ties that to
// a socket, which receives nothing, so the end of the process undoes it too.
func HoldPromiscuous(link Link) (io.Closer, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("making %s promiscuous: %w: this needs CAP_NET_RAW", link.Name, err)
	}
	request := unix.PacketMreq{Ifindex: int32(link.Index), Type: unix.PACKET_MR_PROMISC}
	if err := unix.SetsockoptPacketMreq(fd, unix.SOL_PACKET, unix.PACKET_ADD_MEMBERSHIP, &request); err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("making %s promiscuous: %w", link.Name, err)
	}
	return os.NewFile(uintptr(fd), "promiscuous "+link.Name), nil
}
