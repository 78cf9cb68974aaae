package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host/affinity"
	"github.com/millrace-io/millrace/tile"
)

var loopback = netip.MustParseAddr("127.0.0.1")

const socketBuffer = 4 << 20

// receiveSocket fills an engine's socket and an ordinary one in turn, and takes
// the CPU time of the thread that empties each. All of it runs on one CPU.
func receiveSocket(s *session) (r result, err error) {
	cpus, err := affinity.Allowed()
	if err != nil {
		return r, err
	}
	e, err := engine.Open(engine.Config{Backend: engine.Socket, CPUs: cpus[:1], ReceiveBuffer: socketBuffer})
	if err != nil {
		return r, err
	}
	defer e.Close()
	granted, err := strconv.Atoi(e.Info().Features["receive_buffer"])
	if err != nil {
		return r, err
	}
	d := &socketDrain{packets: granted / 1024, held: make(chan struct{}), released: make(chan struct{}), took: make(chan time.Duration, 1)}
	if d.plain, err = listen(netip.IPv4Unspecified(), 0); err != nil {
		return r, err
	}
	defer d.plain.Close()
	if d.sender, err = listen(loopback, 0); err != nil {
		return r, err
	}
	defer d.sender.Close()
	if d.port, err = freePort(); err != nil {
		return r, err
	}
	_, err = e.AddFlow(engine.FlowConfig{Rule: flow.MustParse(fmt.Sprint("udp:", d.port)), NewHandler: func(int) tile.Handler { return d.handle }})
	if err = errors.Join(err, e.Start()); err != nil {
		return r, err
	}
	r, err = onCPU(cpus[0], func() (result, error) { return alternate(s.turns(70), d.engineRound, d.plainRound) })
	r.Limit, r.Note = 0.77, fmt.Sprintf("a ReadFromUDPAddrPort loop; %d packets wait", d.packets)
	return r, err
}

type socketDrain struct {
	sender, plain *net.UDPConn
	port          uint16 // the engine's
	packets       int

	// A round's first packet holds the tile while its socket fills.
	held, released chan struct{}
	took           chan time.Duration
	left           int
	start          time.Duration

	seen uint64 // both sides look at each packet's source and payload
}

func (d *socketDrain) handle(b *tile.Batch) {
	if d.left == 0 {
		d.held <- struct{}{}
		<-d.released
		d.left, d.start = d.packets, threadCPUTime()
		return
	}
	packets := b.Packets()
	for i := range packets {
		d.seen += uint64(packets[i].Src().Port()) + uint64(packets[i].Payload()[0])
	}
	if d.left -= len(packets); d.left == 0 {
		d.took <- threadCPUTime() - d.start
	}
}

func (d *socketDrain) engineRound() (float64, error) {
	if err := sendDatagrams(d.sender, d.port, 1); err != nil {
		return 0, err
	}
	<-d.held
	err := sendDatagrams(d.sender, d.port, d.packets)
	d.released <- struct{}{}
	select {
	case took := <-d.took:
		return float64(took) / float64(d.packets), err
	case <-time.After(10 * time.Second):
		return 0, errors.Join(err, errors.New("the engine lost packets"))
	}
}

func (d *socketDrain) plainRound() (float64, error) {
	if err := errors.Join(sendDatagrams(d.sender, portOf(d.plain), d.packets), d.plain.SetReadDeadline(time.Now().Add(10*time.Second))); err != nil {
		return 0, err
	}
	payload, start := make([]byte, 2048), threadCPUTime()
	for range d.packets {
		_, from, err := d.plain.ReadFromUDPAddrPort(payload)
		if err != nil {
			return 0, err
		}
		d.seen += uint64(from.Port()) + uint64(payload[0])
	}
	return float64(threadCPUTime()-start) / float64(d.packets), nil
}

func listen(addr netip.Addr, port uint16) (*net.UDPConn, error) {
	c, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
	if err != nil {
		return nil, err
	}
	if setOption(c, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = c.SetReadBuffer(socketBuffer) // caps rather than fails
	}
	return c, nil
}

func portOf(c *net.UDPConn) uint16 { return c.LocalAddr().(*net.UDPAddr).AddrPort().Port() }

func freePort() (uint16, error) {
	c, err := listen(loopback, 0)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	return portOf(c), nil
}

func sendDatagrams(from *net.UDPConn, port uint16, n int) error {
	var payload [smallPayload]byte
	for range n {
		if _, err := from.WriteToUDPAddrPort(payload[:], netip.AddrPortFrom(loopback, port)); err != nil {
			return err
		}
	}
	return nil
}
