package output

import (
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// What every kernel with UDP GSO takes in one message.
const (
	maxSegments     = 64
	maxSegmentBytes = 65535 - packet.IPv6Size - packet.UDPSize
)

var forwardingReasons = []reason{notUDP, tooLarge, refused, unreachable}

func openDestination(name string, s Spec, env Env) (member, error) {
	addrs, err := resolve(name)
	if err != nil {
		return nil, err
	}
	if err := s.suits(addrs[0].Addr()); err != nil {
		return nil, err
	}
	sock, err := openSocket(addrs[0], s)
	if err != nil {
		return nil, err
	}
	if s.keepSource {
		w := &sourceKeeper{forwarder: forwarder{socket: sock}}
		return newQueue(writer[netip.AddrPort]{w.encode, w.write, w.close, func() {}, func() {}}, s.queueSize, env, append(forwardingReasons, badSource)...), nil
	}
	w := &plainSender{forwarder: forwarder{socket: sock}}
	return newQueue(writer[struct{}]{w.encode, w.write, w.close, func() {}, func() {}}, s.queueSize, env, forwardingReasons...), nil
}

// admits says why a packet cannot go to the destination, if it cannot.
func (f *forwarder) admits(p *tile.Packet) reason {
	const maxPayload4 = 65535 - packet.IPv4Size - packet.UDPSize
	if !p.IsUDP() {
		return notUDP
	} else if len(p.Payload()) > maxPayload4 && f.to.Addr().Is4() {
		return tooLarge
	}
	return sent
}

// A plainSender sends payloads from a UDP socket of its own.
type plainSender struct {
	forwarder
	chunk *chunk[struct{}]
}

func (w *plainSender) encode(c *chunk[struct{}], b *tile.Batch, i int, _ *string) reason {
	p := &b.Packets()[i]
	why := w.admits(p)
	if why == sent {
		c.data = append(c.data, p.Payload()...)
		c.commit(struct{}{})
	}
	return why
}

func (w *plainSender) write(c *chunk[struct{}], t *tally) error {
	w.chunk = c
	return w.forward(w, c.data, c.len(), t)
}

// compose joins datagrams of one size, and a last one that may be shorter.
func (w *plainSender) compose(first, most int) (n int) {
	c := w.chunk
	size := c.size(first)
	if n = 1; size > 0 && size < w.unsegmented {
		most = min(most, maxSegments, maxSegmentBytes/size)
		for n < most && c.size(first+n) == size {
			n++
		}
		if n < most && c.size(first+n) < size && c.size(first+n) > 0 {
			n++
		}
	}
	w.outbox.Start(netip.Addr{}, w.to, w.link)
	data := c.bytes(first, first+n)
	if w.outbox.Append(mem.Addr(data), len(data)); n > 1 {
		w.outbox.Segment(size)
	}
	return n
}

func (w *plainSender) size(i int) int { return w.chunk.size(i) }

// A sourceKeeper sends from the exporters' addresses. It writes the UDP header,
// and leaves the IP header and fragments to a raw socket.
type sourceKeeper struct {
	forwarder
	chunk *chunk[netip.AddrPort]
}

func (w *sourceKeeper) encode(c *chunk[netip.AddrPort], b *tile.Batch, i int, _ *string) reason {
	p := &b.Packets()[i]
	if why := w.admits(p); why != sent {
		return why
	}
	src := p.Src()
	if a := src.Addr(); a.Is4() != w.to.Addr().Is4() || a.IsUnspecified() || a.IsMulticast() || a.Is4In6() {
		return badSource
	}
	c.data = append(append(c.data, make([]byte, packet.UDPSize)...), p.Payload()...)
	c.commit(src)
	return sent
}

func (w *sourceKeeper) write(c *chunk[netip.AddrPort], t *tally) error {
	w.chunk = c
	for i, src := range c.notes {
		putUDPHeader(c.bytes(i, i+1), src, w.to)
	}
	return w.forward(w, c.data, c.len(), t)
}

func (w *sourceKeeper) compose(first, _ int) int {
	// In a raw socket's address, the port is the protocol or 0.
	w.outbox.Start(w.chunk.notes[first].Addr(), netip.AddrPortFrom(w.to.Addr(), 0), w.link)
	w.outbox.Append(mem.Addr(w.chunk.bytes(first, first+1)), w.size(first))
	return 1
}

func (w *sourceKeeper) size(i int) int { return w.chunk.size(i) }

// putUDPHeader fills in the first bytes of a datagram.
func putUDPHeader(udp []byte, src, dst netip.AddrPort) {
	be := binary.BigEndian
	be.PutUint64(udp, uint64(src.Port())<<48|uint64(dst.Port())<<32|uint64(len(udp))<<16)
	// The ::ffff: before an IPv4 address adds nothing in ones' complement.
	from, to := src.Addr().As16(), dst.Addr().As16()
	pseudo := packet.Sum(from[:], packet.Sum(to[:], packet.SumOf(packet.ProtoUDP)+packet.SumOf(uint16(len(udp)))))
	putUDPChecksum(udp, packet.Sum(udp, pseudo))
}

func putUDPChecksum(udp []byte, sum uint64) {
	field := ^packet.Fold(sum)
	if field == 0 { // which would mean that there is none
		field = 0xffff
	}
	binary.BigEndian.PutUint16(udp[6:], field)
}
