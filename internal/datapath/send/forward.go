package send

import (
	"cmp"
	"math/bits"
	"net/netip"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// Received is some packets of a batch.
type Received struct {
	Descs []packet.Desc
	// Which has bit i set to select Descs[i], and no bit beyond them.
	Which uint64
	Port  int
	// Queue is where they came from. If it is set, those that are sent are used up.
	Queue backend.Queue
}

// Unsent holds selections of the packets that were not sent, by cause.
type Unsent struct{ NoRoute, TooLarge, QueueFull, Unreachable uint64 }

func (u *Unsent) add(bit uint64, err error) {
	switch err {
	case ErrQueueFull:
		u.QueueFull |= bit
	case ErrTooLarge:
		u.TooLarge |= bit
	default:
		u.Unreachable |= bit
	}
}

// Forward sends the payloads of received packets to a destination.
func (s *Sender) Forward(d *Destination, source *netip.AddrPort, in Received) (u Unsent) {
	s.busy = true
	p := s.pathTo(d, source)
	if p.ring != nil {
		u = s.forwardByRing(p, in)
	} else {
		for left := in.Which; left != 0; left &= left - 1 {
			if p.state == route.Dead || header.IsSpent(&in.Descs[bits.TrailingZeros64(left)]) {
				u.Unreachable |= left & -left
			} else {
				u.NoRoute |= left & -left
			}
		}
	}
	if d.BypassOnly || u == (Unsent{}) {
		return u
	}
	return s.forwardByKernel(p, in, u)
}

func (s *Sender) forwardByRing(p *path, in Received) (u Unsent) {
	r, t, keep := p.ring, &p.template, p.destination.Keep
	if r.Free() < bits.OnesCount64(in.Which) {
		makeRoom(r)
	}
	r.Charge(&p.account)
	first := r.Posted
	for left := in.Which; left != 0; left &= left - 1 {
		d, bit := &in.Descs[bits.TrailingZeros64(left)], left&-left
		switch {
		case header.IsSpent(d):
			u.Unreachable |= bit
		case keep&header.KeepSource != 0 && !t.CanKeepSource(d):
			u.NoRoute |= bit
		case int(d.PayloadLen) > p.maxPayload:
			u.TooLarge |= bit
		case r.Full():
			u.QueueFull |= bit
		default:
			r.Post(t.Forward(r.Next(), d, keep, p.nextID, r.Offloads))
			p.nextID++
			in.useUp(d)
		}
	}
	p.taken += uint64(r.Posted - first)
	return u
}

func (in *Received) useUp(d *packet.Desc) {
	if in.Queue != nil {
		header.Spend(d)
	}
}

// forwardByKernel sends or drops each packet that the ring left.
func (s *Sender) forwardByKernel(p *path, in Received, byRing Unsent) (u Unsent) {
	for left := byRing.NoRoute | byRing.TooLarge | byRing.QueueFull | byRing.Unreachable; left != 0; left &= left - 1 {
		d, bit := &in.Descs[bits.TrailingZeros64(left)], left&-left
		var err error
		switch {
		case byRing.QueueFull&bit != 0:
			err = s.dropFor(p, QueueFull)
		case header.IsSpent(d):
			err = s.dropFor(p, Unreachable)
		default:
			err = s.sendByKernelFor(p, d.Payload())
		}
		if err == nil {
			in.useUp(d)
		} else {
			u.add(bit, err)
		}
	}
	return u
}

// SendTo is Send for a destination.
func (s *Sender) SendTo(d *Destination, source *netip.AddrPort, payloads [][]byte) (first error) {
	s.busy = true
	p := s.pathTo(d, source)
	for len(payloads) > 0 {
		n, r := 1, p.ring
		switch {
		case r == nil || len(payloads[0]) > p.maxPayload:
			first = cmp.Or(first, s.sendByKernelFor(p, payloads[0]))
		case r.Full() && !makeRoom(r):
			first = cmp.Or(first, s.dropFor(p, QueueFull))
		default:
			r.Charge(&p.account)
			n = p.template.Fill(r, payloads, p.maxPayload)
			p.taken += uint64(n)
		}
		payloads = payloads[n:]
	}
	return first
}

func (s *Sender) sendByKernelFor(p *path, payload []byte) error {
	d := p.destination
	if reason, ok := check(d.Addr, payload); !ok {
		return s.dropFor(p, reason)
	}
	if d.BypassOnly && p.ring != nil {
		return s.dropFor(p, TooLarge)
	}
	if d.BypassOnly || s.kernel == nil {
		return s.dropFor(p, Unreachable)
	}
	s.chargeKernel(&p.account)
	p.taken++
	err := s.kernelTook(s.kernel.Send(p.from(), d.Addr, payload))
	if err != nil {
		p.account.Failed++
	}
	return err
}

func (s *Sender) dropFor(p *path, reason Reason) error {
	p.taken++
	p.account.Failed++
	return s.counts.drop(reason)
}

// Echo answers received packets with their own payloads.
func (s *Sender) Echo(in Received) (u Unsent) {
	for left := in.Which; left != 0; left &= left - 1 {
		d := &in.Descs[bits.TrailingZeros64(left)]
		if err := s.Reply(in.Port, d, d.Payload()); err != nil {
			u.add(left&-left, err)
		} else {
			in.useUp(d)
		}
	}
	return u
}
