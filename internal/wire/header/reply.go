package header

import (
	"errors"
	"net/netip"

	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// The reasons why no reply was written.
var (
	ErrTooLarge     = errors.New("the reply does not fit in one frame")
	ErrUnanswerable = errors.New("the packet cannot be answered: it is mirrored or not UDP, or lacks a sender or an address to answer from")
	ErrViaKernel    = errors.New("the packet came through a socket, so its reply must too")
)

// replyAny answers every kind of packet. Faster ways must agree with it.
func replyAny(frame []byte, d *packet.Desc, payload []byte, own *Own, can sendring.Offload) (n int, used sendring.Offload, err error) {
	var a answer
	switch {
	case !a.read(d, own):
		return 0, 0, ErrUnanswerable
	case d.Flags&packet.ViaKernel != 0:
		return 0, 0, ErrViaKernel
	case a.link[6]&groupBit != 0:
		return 0, 0, ErrUnanswerable
	}
	size := a.tunnel.Overhead() + a.carriedSize() + len(payload)
	if size > min(own.MTU, maxPacket, len(frame)-len(a.link)) {
		return 0, 0, ErrTooLarge
	}
	l := layout{offload: sendring.OffloadPlain}
	l.putLinkReply(frame, a.link, own)
	if d.Encap != packet.Plain {
		l.putOuter(frame, &a.tunnel, DefaultTTL)
	}
	a.putCarried(&l, frame, own)
	if !hasUsualTags(a.link) || len(a.innerLink) > packet.EthernetSize {
		l.offload = sendring.NoOffload
	}
	n, used = l.finish(frame, payload, can)
	return n, used, nil
}

// ReplyGRE writes the answer to a tunnelled packet from its GRE header on, with
// every checksum, for a raw socket to send from local to remote.
func ReplyGRE(b []byte, d *packet.Desc, payload []byte, own *Own) (n int, local, remote netip.Addr, err error) {
	var a answer
	if d.Encap == packet.Plain || !a.read(d, own) {
		return 0, local, remote, ErrUnanswerable
	}
	if a.tunnel.greSize()+a.carriedSize()+len(payload) > min(len(b), maxPacket-ipSize(a.tunnel.Remote)) {
		return 0, local, remote, ErrTooLarge
	}
	var l layout
	a.putCarried(&l, b, own)
	n, _ = l.finish(b, payload, sendring.NoOffload)
	return n, a.tunnel.Local, a.tunnel.Remote, nil
}

// An answer is what a reply takes from a packet.
type answer struct {
	link, innerLink []byte // Ethernet headers with their tags, as received
	src, dst        netip.AddrPort
	tunnel          Tunnel
	greProtocol     uint16
}

func (a *answer) read(d *packet.Desc, own *Own) bool {
	if !Answerable(d) {
		return false
	}
	peer, local := d.Src(), d.Dst()
	src, ok := own.Source(peer.Addr(), local.Addr())
	a.src, a.dst = netip.AddrPortFrom(src, local.Port()), peer
	if d.Encap == packet.Plain {
		a.link = d.Head()[:d.IPAt]
		return ok
	}
	return ok && a.readTunnel(d, own)
}

func (a *answer) readTunnel(d *packet.Desc, own *Own) (ok bool) {
	var h packet.Headers
	in := d.Bytes()
	h.Parse(in) // as it did when the packet arrived
	a.link, a.innerLink = in[:h.Outer.At], in[h.CarriedAt:d.IPAt]
	gre := in[h.Outer.Next:]
	a.greProtocol = be.Uint16(gre[2:])
	t := &a.tunnel
	t.Key, t.HasKey, t.Checksum = h.Key, h.HasKey, be.Uint16(gre)&packet.GREHasChecksum != 0
	t.Remote = h.Outer.Src(in)
	t.Local, ok = own.Source(t.Remote, h.Outer.Dst(in))
	return ok && isHost(t.Remote) && (!h.CarriesEthernet || a.innerLink[6]&groupBit == 0)
}

// carriedSize returns the size of the headers that follow GRE's, if it has one.
func (a *answer) carriedSize() int { return len(a.innerLink) + ipSize(a.dst.Addr()) + packet.UDPSize }

// putCarried appends all that follows the outer IP header, if there is one.
func (a *answer) putCarried(l *layout, b []byte, own *Own) {
	if a.tunnel.Remote.IsValid() {
		l.putGRE(b, &a.tunnel, a.greProtocol)
	}
	if len(a.innerLink) > 0 {
		l.putLinkReply(b, a.innerLink, own)
	}
	l.putDatagram(b, a.src, a.dst, DefaultTTL, 0)
}

// putLinkReply appends the reverse of a received Ethernet header.
func (l *layout) putLinkReply(b, received []byte, own *Own) {
	src := [6]byte(received)
	if src[0]&groupBit != 0 {
		src = own.MAC
	}
	b = b[l.size:]
	*(*[6]byte)(b), *(*[6]byte)(b[6:]) = [6]byte(received[6:]), src
	copy(b[macsSize:], received[macsSize:])
	l.size += len(received)
}

// hasUsualTags reports whether a card can be expected to see past a header's tags.
func hasUsualTags(link []byte) bool {
	for at := macsSize; at < len(link)-2; at += packet.TagSize {
		if tpid := be.Uint16(link[at:]); tpid != packet.TypeVLAN && tpid != packet.TypeQinQ {
			return false
		}
	}
	return len(link) <= packet.EthernetSize+2*packet.TagSize
}
