package interop

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"testing"

	"github.com/quic-go/quic-go"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestQUICDiscoversThePathMTUOnAFXDP(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	const initialSize, grownSize = 1200, 1380
	e, peer := startOnVeth(t)
	var server, tap net.PacketConn
	peer.Do(func() (err error) { server, err = listenByKernel(t, testutil.PeerIP4); return err })
	peer.Do(func() (err error) { tap, err = net.ListenPacket("ip4:udp", testutil.PeerIP4); return err })
	defer tap.Close()

	config := quicConfig.Clone()
	config.EnableDatagrams = true
	config.InitialPacketSize = initialSize
	listener, err := quic.Listen(server, serverTLS(), config)
	testutil.Check(t, err)
	defer listener.Close()
	transport := &quic.Transport{Conn: listenUDP(t, e, ":0")}
	defer transport.Close()
	conn, err := transport.Dial(t.Context(), server.LocalAddr(), &tls.Config{InsecureSkipVerify: true, NextProtos: protocols}, config)
	testutil.Check(t, err)
	accepted, err := listener.Accept(t.Context())
	testutil.Check(t, err)

	// Probes go out only beside other traffic. The tap is read as that goes, so it cannot fill.
	var largest int
	testutil.Eventually(t, "the datagram limit to grow", func() bool {
		testutil.Check(t, conn.SendDatagram([]byte("small")))
		receiveDatagram(t, accepted)
		largest = max(largest, checkDontFragment(t, tap.(*net.IPConn)))
		tooLarge, ok := errors.AsType[*quic.DatagramTooLargeError](conn.SendDatagram(make([]byte, 2000)))
		return ok && tooLarge.MaxDatagramPayloadSize >= grownSize
	})
	testutil.Check(t, conn.SendDatagram(make([]byte, grownSize)))
	if n := receiveDatagram(t, accepted); n != grownSize {
		t.Errorf("got a datagram of %d bytes, want %d", n, grownSize)
	}
	if largest = max(largest, checkDontFragment(t, tap.(*net.IPConn))); largest < grownSize {
		t.Errorf("the largest packet had %d bytes", largest)
	}
	checkRings(t, e, 1)
}

func receiveDatagram(t *testing.T, conn *quic.Conn) (size int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), quicConfig.MaxIdleTimeout)
	defer cancel()
	datagram, err := conn.ReceiveDatagram(ctx)
	testutil.Check(t, err)
	return len(datagram)
}

// checkDontFragment requires DF on the IPv4 packets that wait in a raw socket.
func checkDontFragment(t *testing.T, tap *net.IPConn) (largest int) {
	t.Helper()
	const flagsAt, dontFragment = 6, 0x40
	packet := make([]byte, 1<<16)
	testutil.Check(t, testutil.Must(tap.SyscallConn()).Control(func(fd uintptr) {
		for {
			n, err := unix.Read(int(fd), packet)
			if err != nil {
				return
			}
			if packet[flagsAt]&dontFragment == 0 {
				t.Errorf("a packet of %d bytes has no DF", n)
			}
			largest = max(largest, n)
		}
	}))
	return largest
}
