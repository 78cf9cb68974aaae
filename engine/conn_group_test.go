//go:build linux

package engine_test

import (
	"bytes"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestListenersShareAGroup(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	const group, count = "239.1.2.3:5000", 20
	peer := testutil.NewPeer(t, 1)
	peer.Sh("ip route add 239.0.0.0/8 dev " + testutil.PeerLink)
	var sender net.Conn
	peer.Do(func() (err error) { sender, err = net.Dial("udp", group); return err })
	defer sender.Close()

	for _, backend := range []engine.Backend{engine.Socket, engine.AFXDP} {
		e := testutil.Must(engine.Open(engine.Config{Backend: backend, Interface: testutil.HostLink}))
		defer e.Close()
		testutil.Check(t, e.Start())
		sendTo := func(readers ...*engine.PacketConn) {
			t.Helper()
			for _, want := range testutil.Numbered(0, count, 100) {
				testutil.Must(sender.Write(want))
				for _, c := range readers {
					got := make([]byte, 200)
					testutil.Check(t, c.SetReadDeadline(time.Now().Add(20*time.Second)))
					n, _, err := c.ReadFrom(got)
					if err != nil || !bytes.Equal(got[:n], want) {
						t.Fatalf("%s: read %x, %v; want %x", backend, got[:n], err, want)
					}
				}
			}
		}
		expect := func(delivered, missed uint64) {
			t.Helper()
			testutil.Eventually(t, "the counts", func() bool {
				s := e.Stats()
				return s.Delivered == delivered && s.Drops["reader_full"] == missed
			})
		}

		opened := make(chan *engine.PacketConn)
		for range 2 {
			go func() { opened <- testutil.Must(e.ListenPacket("udp", group)) }()
		}
		first, second := <-opened, <-opened
		sendTo(first, second)
		expect(count, 0)

		// An empty buffer takes one datagram, however small it is.
		testutil.Check(t, first.SetReadBuffer(1))
		sendTo(second)
		expect(count+1, count-1)

		testutil.Check(t, first.Close())
		sendTo(second)
		expect(2*count+1, count-1)

		testutil.Check(t, second.Close())
		if flows := e.Stats().Flows; len(flows) != 0 {
			t.Errorf("%s: the last listener left %v", backend, flows)
		}
		sendTo(testutil.Must(e.ListenPacket("udp", group)))
		testutil.Check(t, e.Close())
		if _, err := e.ListenPacket("udp", group); !errors.Is(err, engine.ErrClosed) {
			t.Errorf("%s: joining on a closed engine: %v", backend, err)
		}
	}
}
