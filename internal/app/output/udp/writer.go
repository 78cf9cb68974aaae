package udp

import (
	"cmp"
	"net/netip"

	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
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

func (w *plainSender) fill(batch *mmsg.Batch, first, end int) {
	batch.To(netip.Addr{}, w.forwarder.to, w.forwarder.link)
	for first < end && batch.Add(w.chunk.Bytes(first, first+1)) {
		first++
	}
}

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
			header.PutUDP(c.Bytes(end, end+1), c.Notes[end], to)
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

func (w *sourceKeeper) fill(batch *mmsg.Batch, first, end int) {
	to := netip.AddrPortFrom(w.forwarder.to.Addr(), 0) // in a raw socket's address, the port is the protocol or 0
	for i := first; i < end; i++ {
		batch.To(w.chunk.Notes[i].Addr(), to, w.forwarder.link)
		if !batch.Add(w.chunk.Bytes(i, i+1)) {
			return
		}
	}
}
