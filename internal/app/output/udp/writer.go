package udp

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// What every kernel with UDP GSO takes in one message.
const (
	maxSegments     = 64
	maxSegmentBytes = 65535 - packet.IPv6Size - packet.UDPSize
)

// The reasons for which only this kind loses packets.
var (
	notUDP      = queue.NewReason("not_udp")
	badSource   = queue.NewReason("bad_source")
	tooLarge    = queue.NewReason("too_large")
	refused     = queue.NewReason("refused")
	unreachable = queue.NewReason("unreachable")
	unresolved  = queue.NewReason("unresolved")
	looped      = queue.NewReason("loop")
)

// A plainSender sends payloads from a UDP socket of its own.
type plainSender struct {
	*destination
	chunk *queue.Chunk[struct{}]
}

func (*plainSender) Encode(c *queue.Chunk[struct{}], b *tile.Batch, i int, _ *string) queue.Reason {
	p := &b.Packets()[i]
	if !p.IsUDP() {
		return notUDP
	}
	c.Data = append(c.Data, p.Payload()...)
	c.EndRecord(struct{}{})
	return queue.Sent
}

func (w *plainSender) Write(c *queue.Chunk[struct{}], counts *queue.Counts) error {
	if why, err := w.ready(); err != nil {
		counts.Add(why, c.Len())
		return err
	}
	w.chunk = c
	return w.forwarder.forward(w, c.Data, 0, c.Len(), counts)
}

// compose joins datagrams of one size, and a last one that may be shorter.
func (w *plainSender) compose(first, most int) (n int) {
	c := w.chunk
	size := c.Size(first)
	if n = 1; size > 0 && size < w.forwarder.unsegmented {
		most = min(most, maxSegments, maxSegmentBytes/size)
		for n < most && c.Size(first+n) == size {
			n++
		}
		if n < most && c.Size(first+n) < size && c.Size(first+n) > 0 {
			n++
		}
	}
	w.forwarder.outbox.Start(netip.Addr{}, w.forwarder.to, w.forwarder.link)
	data := c.Bytes(first, first+n)
	if w.forwarder.outbox.Append(mem.Addr(data), len(data)); n > 1 {
		w.forwarder.outbox.Segment(size)
	}
	return n
}

func (w *plainSender) size(i int) int { return w.chunk.Size(i) }

// A sourceKeeper sends from the exporters' addresses. It writes the UDP header,
// and leaves the IP header and fragments to a raw socket.
type sourceKeeper struct {
	*destination
	chunk *queue.Chunk[netip.AddrPort]
}

func (*sourceKeeper) Encode(c *queue.Chunk[netip.AddrPort], b *tile.Batch, i int, _ *string) queue.Reason {
	p := &b.Packets()[i]
	if !p.IsUDP() {
		return notUDP
	}
	src := p.Src()
	if a := src.Addr(); a.IsUnspecified() || a.IsMulticast() || a.Is4In6() {
		return badSource
	}
	c.Data = append(append(c.Data, make([]byte, packet.UDPSize)...), p.Payload()...)
	c.EndRecord(src)
	return queue.Sent
}

// Write skips sources of the other IP family. Encode cannot, as a name may change its family.
func (w *sourceKeeper) Write(c *queue.Chunk[netip.AddrPort], counts *queue.Counts) (loss error) {
	if why, err := w.ready(); err != nil {
		counts.Add(why, c.Len())
		return err
	}
	w.chunk = c
	to := w.forwarder.to
	for first := 0; first < c.Len(); {
		end := first
		for ; end < c.Len() && c.Notes[end].Addr().Is4() == to.Addr().Is4(); end++ {
			PutHeader(c.Bytes(end, end+1), c.Notes[end], to)
		}
		if end == first {
			counts.Add(badSource, 1)
			first++
			continue
		}
		loss = cmp.Or(w.forwarder.forward(w, c.Data, first, end, counts), loss)
		first = end
	}
	return loss
}

func (w *sourceKeeper) compose(first, _ int) int {
	// In a raw socket's address, the port is the protocol or 0.
	w.forwarder.outbox.Start(w.chunk.Notes[first].Addr(), netip.AddrPortFrom(w.forwarder.to.Addr(), 0), w.forwarder.link)
	w.forwarder.outbox.Append(mem.Addr(w.chunk.Bytes(first, first+1)), w.size(first))
	return 1
}

func (w *sourceKeeper) size(i int) int { return w.chunk.Size(i) }

// PutHeader fills in the first bytes of a datagram.
func PutHeader(udp []byte, src, dst netip.AddrPort) {
	be := binary.BigEndian
	be.PutUint64(udp, uint64(src.Port())<<48|uint64(dst.Port())<<32|uint64(len(udp))<<16)
	// The ::ffff: before an IPv4 address adds nothing in ones' complement.
	from, to := src.Addr().As16(), dst.Addr().As16()
	pseudo := packet.Sum(from[:], packet.Sum(to[:], packet.SumOf(packet.ProtoUDP)+packet.SumOf(uint16(len(udp)))))
	PutChecksum(udp, packet.Sum(udp, pseudo))
}

// PutChecksum completes a sum.
func PutChecksum(udp []byte, sum uint64) {
	field := ^packet.Fold(sum)
	if field == 0 { // which would mean that there is none
		field = 0xffff
	}
	binary.BigEndian.PutUint16(udp[6:], field)
}
