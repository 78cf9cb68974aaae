package send

import (
	"cmp"
	"math/bits"
	"net/netip"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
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
func (s *Sender) Forward(d *Destination, source *netip.AddrPort, in *Received) (u Unsent) {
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

func (s *Sender) forwardByRing(p *path, in *Received) (u Unsent) {
	r, f, run := p.ring, &p.headers, &s.run
	if r.Free() < bits.OnesCount64(in.Which) {
		makeRoom(r)
	}
	r.Charge(&p.account)
	for run.Descs, run.Left = in.Descs, in.Which; run.Left != 0; {
		if n := run.Forward(r, f, in.Queue != nil); n > 0 {
			p.taken += uint64(n)
			if in.Queue != nil {
				in.post(r, run.Received[:n])
			}
			continue
		}
		d, bit := &in.Descs[bits.TrailingZeros64(run.Left)], run.Left&-run.Left
		run.Left &^= bit
		switch {
		case header.IsSpent(d):
			u.Unreachable |= bit
		case f.Keep&header.KeepSource != 0 && !f.CanKeepSource(d):
			u.NoRoute |= bit
		case int(d.PayloadLen) > f.MaxPayload:
			u.TooLarge |= bit
		case r.Full():
			u.QueueFull |= bit
		default:
			if in.Queue != nil && header.CanOverwrite(d, f.Size()) {
				s.postInPlace(r, in, d, f.ForwardInPlace(d, f.Keep, f.NextID, r.Offloads))
			} else {
				r.Post(f.Forward(r.Next(), d, f.Keep, f.NextID, r.Offloads))
			}
			f.NextID++
			p.taken++
			in.useUp(d)
		}
	}
	return u
}

// post queues received frames that have been rewritten and described.
func (in *Received) post(r *sendring.Ring, frames []uintptr) {
	if q, ok := in.Queue.(sendring.Exchanger); ok {
		q.Exchange(r, frames)
	} else {
		r.PostCopies(frames)
	}
}

func (s *Sender) postInPlace(r *sendring.Ring, in *Received, d *packet.Desc, o sendring.Outgoing) {
	r.Describe(0, o)
	s.run.Received[0] = d.Frame
	in.post(r, s.run.Received[:1])
}

func (in *Received) useUp(d *packet.Desc) {
	if in.Queue != nil {
		header.Spend(d)
	}
}

// forwardByKernel sends or drops each packet that the ring left.
func (s *Sender) forwardByKernel(p *path, in *Received, byRing Unsent) (u Unsent) {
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

// SendTo is Send for a destination. One more payload for the last destination takes a
// short way, on which nothing is live across a call, so that nothing is spilled.
func (s *Sender) SendTo(d *Destination, source *netip.AddrPort, payloads [][]byte) error {
	recent := &s.recent
	if len(payloads) != 1 || !recent.is(d, source) || len(payloads[0]) > recent.maxBare || !recent.row.Holds() {
		return s.sendAllTo(d, source, payloads)
	}
	p, payload := recent.path, payloads[0]
	p.taken++
	frame := mem.At[header.BareFrame](recent.row.Post(header.BareOutgoing + uint64(len(payload))))
	frame.PutHeaders(&p.headers.Template)
	frame.PutLengths(&p.headers.Template, uint32(len(payload)))
	if !frame.PutShort(payload) {
		copy(frame[header.BareSize:], payload)
	}
	return nil
}

func (s *Sender) sendAllTo(d *Destination, source *netip.AddrPort, payloads [][]byte) (first error) {
	p := s.pathTo(d, source)
	for len(payloads) > 0 {
		n, r := 1, p.ring
		switch {
		case r == nil || len(payloads[0]) > p.headers.MaxPayload:
			first = cmp.Or(first, s.sendByKernelFor(p, payloads[0]))
		case r.Full() && !makeRoom(r):
			first = cmp.Or(first, s.dropFor(p, QueueFull))
		default:
			r.Charge(&p.account)
			n = p.headers.Fill(r, payloads, p.headers.MaxPayload)
			p.taken += uint64(n)
		}
		payloads = payloads[n:]
	}
	if r := p.ring; r != nil && r.Offloads != sendring.NoOffload && p.headers.Size() == header.BareSize {
		s.recent.row = r.Row(&p.account)
		s.recent.maxBare = p.headers.MaxPayload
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

// Echo answers received packets with their own payloads. Their queue must be set.
func (s *Sender) Echo(in *Received) (u Unsent) {
	s.busy = true
	var r *sendring.Ring
	var own *header.Own
	if in.Port < len(s.ports) && s.ports[in.Port].ring != nil {
		r, own = s.ports[in.Port].ring, s.ports[in.Port].own.Load()
		if r.Free() < bits.OnesCount64(in.Which) {
			makeRoom(r)
		}
		r.Charge(nil)
	}
	run := &s.run
	for run.Descs, run.Left = in.Descs, in.Which; run.Left != 0; {
		if r != nil {
			if n := run.ReplyInPlace(r, own); n > 0 {
				in.post(r, run.Received[:n])
				continue
			}
		}
		d, bit := &in.Descs[bits.TrailingZeros64(run.Left)], run.Left&-run.Left
		run.Left &^= bit
		if err := s.echoOne(r, own, in, d); err != nil {
			u.add(bit, err)
		} else {
			header.Spend(d)
		}
	}
	return u
}

func (s *Sender) echoOne(r *sendring.Ring, own *header.Own, in *Received, d *packet.Desc) error {
	if header.IsSpent(d) {
		return s.counts.drop(Unreachable)
	}
	if r != nil && d.Flags&packet.ViaKernel == 0 {
		if r.Full() { // Echo has tried to make room, and a stuck device is slow to ask
			return s.counts.drop(QueueFull)
		}
		if o, ok := s.head.ReplyInPlace(d, own, r.Room, r.Offloads); ok {
			s.postInPlace(r, in, d, o)
			return nil
		}
	}
	return s.Reply(in.Port, d, d.Payload())
}
