package header

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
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
	size := a.carriedSize() + len(payload)
	if d.Encap != packet.Plain {
		size += ipSize(a.tunnel.Remote) + a.tunnel.headerSize()
	}
	if size > min(own.MTU, maxPacket, len(frame)-len(a.link)) {
		return 0, 0, ErrTooLarge
	}
	l := layout{offload: sendring.OffloadPlain}
	l.putLinkReply(frame, a.link, own)
	if d.Encap != packet.Plain {
		l.putTunnel(frame, &a.tunnel, DefaultTTL, a.carries)
	}
	a.putCarried(&l, frame, own)
	if !hasUsualTags(a.link) || len(a.innerLink) > packet.EthernetSize {
		l.offload = sendring.NoOffload
	}
	n, used = l.finish(frame, payload, can)
	return n, used, nil
}

// ReplyGRE writes the answer to a packet in GRE from its GRE header on, with
// every checksum, for a raw socket to send from local to remote.
func ReplyGRE(b []byte, d *packet.Desc, payload []byte, own *Own) (n int, local, remote netip.Addr, err error) {
	var a answer
	if d.Encap.Tunnel() != flow.GRE || !a.read(d, own) {
		return 0, local, remote, ErrUnanswerable
	}
	n, err = a.writeForSocket(b, payload, own)
	return n, a.tunnel.Local, a.tunnel.Remote, err
}

// ReplyOverlay is ReplyGRE for VXLAN and Geneve, and a UDP socket. Both ports are
// the tunnel's, since that is where the flow has its socket.
func ReplyOverlay(b []byte, d *packet.Desc, payload []byte, own *Own) (n int, local, remote netip.AddrPort, err error) {
	var a answer
	if !a.read(d, own) || !a.tunnel.OverUDP() {
		return 0, local, remote, ErrUnanswerable
	}
	n, err = a.writeForSocket(b, payload, own)
	port := a.tunnel.Overlay.DstPort
	return n, netip.AddrPortFrom(a.tunnel.Local, port), netip.AddrPortFrom(a.tunnel.Remote, port), err
}

// writeForSocket starts at the tunnel's own header.
func (a *answer) writeForSocket(b, payload []byte, own *Own) (n int, err error) {
	if a.tunnel.headerSize()+a.carriedSize()+len(payload) > min(len(b), maxPacket-ipSize(a.tunnel.Remote)) {
		return 0, ErrTooLarge
	}
	var l layout
	if a.tunnel.OverUDP() {
		l.putOverlay(b, &a.tunnel, a.carries)
	} else {
		l.putGRE(b, &a.tunnel, a.carries)
	}
	a.putCarried(&l, b, own)
	n, _ = l.finish(b, payload, sendring.NoOffload)
	return n, nil
}

// An answer is what a reply takes from a packet.
type answer struct {
	link, innerLink []byte // Ethernet headers with their tags, as received
	src, dst        netip.AddrPort
	tunnel          Tunnel
	carries         uint16 // the EtherType in the tunnel's header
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
	in := h.Reparse(d)
	// Labels hold for one direction only, and an endpoint that does not know a
	// critical option must not act on the packet (RFC 8926, section 3.5).
	if h.Inner.At != int(d.IPAt) || h.Labelled || h.Critical {
		return false
	}
	a.link, a.innerLink = in[:h.Outer.At], in[h.CarriedAt:d.IPAt]
	a.carries = etherType(a.dst.Addr())
	if h.CarriesEthernet {
		a.carries = packet.TypeEthernet
	}
	t, outer := &a.tunnel, in[h.Outer.Next:]
	t.Key, t.HasKey = h.Key, h.HasKey
	if packet.Tunnels[h.Tunnel].OverUDP() {
		// The question's source port is already a hash of the inner flow.
		t.Overlay = Overlay{Kind: h.Tunnel, SrcPort: cmp.Or(be.Uint16(outer), h.OuterPort), DstPort: h.OuterPort}
		t.Checksum = be.Uint16(outer[6:]) != 0
	} else {
		t.Checksum = be.Uint16(outer)&packet.GREHasChecksum != 0
	}
	t.Remote = h.Outer.Src(in)
	t.Local, ok = own.Source(t.Remote, h.Outer.Dst(in))
	return ok && isHost(t.Remote) && (!h.CarriesEthernet || a.innerLink[6]&groupBit == 0)
}

// carriedSize returns the size of the headers that follow the tunnel's, if it has one.
func (a *answer) carriedSize() int { return len(a.innerLink) + ipSize(a.dst.Addr()) + packet.UDPSize }

// putCarried appends those headers.
func (a *answer) putCarried(l *layout, b []byte, own *Own) {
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
