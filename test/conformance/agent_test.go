package conformance

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"os/exec"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

// The agent is this test binary, run at the far end of the cable. The suite
// calls it through pipes or, from a guest, by TCP over the cable itself.
const (
	agentArgument = "agent"
	agentAddress  = testutil.PeerIP4 + ":7000"
)

// A Datagram is one that a socket of the agent's sends or has received.
type Datagram struct {
	Local, Remote netip.AddrPort
	Payload       []byte
}

// Agent's methods are served by net/rpc.
type Agent struct {
	wire    int
	mu      sync.Mutex
	sockets map[netip.AddrPort]int
}

func serveAgent() error {
	a := &Agent{wire: -1, sockets: map[netip.AddrPort]int{}}
	if err := rpc.Register(a); err != nil {
		return err
	}
	if err := a.Reopen(true, nil); err != nil {
		return err
	}
	if !slices.Contains(os.Args, "tcp") {
		rpc.ServeConn(pipes{os.Stdin, os.Stdout})
		return nil
	}
	listener, err := net.Listen("tcp", agentAddress)
	if err != nil {
		return err
	}
	conn, err := listener.Accept()
	if err == nil {
		rpc.ServeConn(conn)
	}
	return err
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

func bigSocket(domain, kind int) (int, error) {
	fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20)
	}
	return fd, err
}

// Reopen attaches to the cable, which may have been replaced.
func (a *Agent) Reopen(_ bool, _ *bool) error { return a.attach(testutil.PeerLink) }

func (a *Agent) attach(name string) error {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	unix.Close(a.wire)
	if a.wire, err = bigSocket(unix.AF_PACKET, unix.SOCK_RAW); err != nil {
		return err
	}
	if err := unix.SetsockoptInt(a.wire, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1); err != nil {
		return err
	}
	if err := unix.SetsockoptInt(a.wire, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1); err != nil {
		return err
	}
	return unix.Bind(a.wire, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: link.Index})
}

// Inject puts frames on the cable.
func (a *Agent) Inject(frames [][]byte, _ *bool) error {
	for _, frame := range frames {
		_, err := unix.Write(a.wire, frame)
		for tries := 0; err == unix.ENOBUFS && tries < 1e6; tries++ { // veth's own ring was full
			_, err = unix.Write(a.wire, frame)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Frames returns the UDP and GRE frames that have come since the last call.
func (a *Agent) Frames(_ bool, frames *[][]byte) error {
	for b, control := make([]byte, 1<<16), make([]byte, 64); ; {
		n, controlSize, _, _, err := unix.Recvmsg(a.wire, b, control, unix.MSG_DONTWAIT)
		if err != nil {
			return nil
		}
		frame := slices.Clone(b[:n])
		// The kernel has moved the first tag into a tpacket_auxdata.
		if aux := control[unix.CmsgLen(0):controlSize]; aux[0]&unix.TP_STATUS_VLAN_VALID != 0 {
			frame = slices.Insert(frame, 12, aux[19], aux[18], aux[17], aux[16])
		}
		if isOurs(frame) {
			*frames = append(*frames, frame)
		}
	}
}

// Sh runs a shell command.
func (a *Agent) Sh(command string, output *string) error {
	out, err := exec.Command("sh", "-c", command).CombinedOutput()
	if *output = string(out); err != nil {
		return fmt.Errorf("%s: %w\n%s", command, err, out)
	}
	return nil
}

func sockaddr(a netip.AddrPort) (domain int, _ unix.Sockaddr) {
	if a.Addr().Is4() {
		return unix.AF_INET, &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return unix.AF_INET6, &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}

func (a *Agent) socket(local netip.AddrPort) (fd int, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if fd, ok := a.sockets[local]; ok {
		return fd, nil
	}
	domain, address := sockaddr(local)
	if fd, err = bigSocket(domain, unix.SOCK_DGRAM); err == nil {
		a.sockets[local], err = fd, unix.Bind(fd, address)
	}
	return fd, err
}

// Send sends datagrams from ordinary sockets, which it opens as needed.
func (a *Agent) Send(datagrams []Datagram, _ *bool) error {
	for _, d := range datagrams {
		fd, err := a.socket(d.Local)
		if _, to := sockaddr(d.Remote); err == nil {
			err = unix.Sendto(fd, d.Payload, 0, to)
		}
		if err != nil {
			return fmt.Errorf("%v to %v: %w", d.Local, d.Remote, err)
		}
	}
	return nil
}

// Receive returns what an ordinary socket holds, and opens it if need be.
func (a *Agent) Receive(local netip.AddrPort, datagrams *[]Datagram) error {
	fd, err := a.socket(local)
	for b := make([]byte, 1<<16); err == nil; {
		n, from, err := unix.Recvfrom(fd, b, unix.MSG_DONTWAIT)
		if err != nil {
			break
		}
		d := Datagram{Local: local, Payload: slices.Clone(b[:n])}
		switch from := from.(type) {
		case *unix.SockaddrInet4:
			d.Remote = netip.AddrPortFrom(netip.AddrFrom4(from.Addr), uint16(from.Port))
		case *unix.SockaddrInet6:
			d.Remote = netip.AddrPortFrom(netip.AddrFrom16(from.Addr), uint16(from.Port))
		}
		*datagrams = append(*datagrams, d)
	}
	return err
}
