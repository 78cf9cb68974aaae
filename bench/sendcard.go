package main

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
)

const sendRingSize = 1024

// newSender returns a tile's sender, for one port with the usual MTU.
func newSender() *send.Sender {
	var own atomic.Pointer[header.Own]
	own.Store(&header.Own{MTU: 1500})
	return send.New([]*atomic.Pointer[header.Own]{&own}, nil)
}

// A sendCard is a real mlx5 send queue, and the model card's side of it.
type sendCard struct {
	ring      *sendring.Ring
	cqes      [][ring.CQESize]byte
	doorbell  *[8]byte
	completed uint32
}

func (m *cardMemory) newSendCard(frames uintptr) *sendCard {
	c := &sendCard{ring: &sendring.Ring{
		Base: frames, Stride: uintptr(frameStride), Room: frameRoom,
		Frames: make([]sendring.Outgoing, sendRingSize), Offloads: sendring.OffloadTunnel,
	}}
	cq, uar := ring.NewCQ(m.ring(sendRingSize, ring.CQESize), 0), m.pages(4096)
	ring.NewTX(ring.TXConfig{SQ: m.ring(sendRingSize, ring.BlockSize), CQ: cq, Number: 1, UAR: uar, LKey: 2, MultiPacketSize: 1024}, c.ring)
	c.cqes = mem.Slice[[ring.CQESize]byte](cq.Entries, sendRingSize)
	c.doorbell = mem.At[[8]byte](uar + 0x800)
	return c
}

// newSendCard gives a receiver that has not run a send queue in its own region, as
// the driver does. The frames are its spares, so its handler must keep nothing.
func (r *receiver) newSendCard() *sendCard {
	return r.cardMemory.newSendCard(r.card.frame(0) + uintptr(r.job.ring*frameStride))
}

// complete completes the entry that the doorbell names, and so all before it.
func (c *sendCard) complete() {
	e := &c.cqes[c.completed%sendRingSize]
	e[cqeEntryAt], e[cqeEntryAt+1] = c.doorbell[1], c.doorbell[2]
	e[cqeOwnerAt] = byte(c.completed / sendRingSize & 1)
	c.completed++
}

// digest is that of c/sent.h, over the last n frames.
func (c *sendCard) digest(n uint32) (sum uint64) {
	for at := c.ring.Posted - n; at != c.ring.Posted; at++ {
		for i, b := range c.ring.Frame(at) {
			if i < 14 || i == 16 || i == 17 || i >= 26 && i != 40 && i != 41 {
				sum += uint64(i+1) * uint64(b)
			}
		}
	}
	return sum
}

// A routed is a real router, with the kernel's route to a neighbour on a veth.
// Nothing is sent on that: the frames go to a sendCard.
type routed struct {
	cardMemory
	router   *route.Router
	src, dst netip.AddrPort
	spec     header.Spec
}

func (s *session) newRouted() (*routed, error) {
	n, err := s.newNetwork()
	if err != nil {
		return nil, err
	}
	r := &routed{src: netip.AddrPortFrom(n.ours.near, port), dst: netip.AddrPortFrom(n.ours.sink, port)}
	r.mapped.Push(func() error {
		n.close()
		return nil
	})
	monitor := host.NewMonitor(host.Linux{})
	r.mapped.Push(monitor.Close)
	if r.router, err = route.New(monitor, n.ours.name, n.ours.name, func(err error) { panic(err) }); err != nil {
		r.close()
		return nil, err
	}
	r.mapped.Push(r.router.Close)
	for range 500 {
		var state route.State
		if r.spec, _, state = r.router.Find(r.src, r.dst, ""); state == route.Ready {
			return r, nil
		}
		time.Sleep(10 * time.Millisecond)
	}
	r.close()
	return nil, errors.New("the router found no route to the veth's neighbour")
}
