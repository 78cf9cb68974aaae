package tiletest

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// A recorder stands in for the kernel's sockets, and notes what they are given.
type recorder struct {
	rules *classify.Table
	sent  []Packet
	total uint64
}

func (r *recorder) record(p Packet) error {
	p.Payload = bytes.Clone(p.Payload)
	r.sent = append(r.sent, p)
	r.total++
	return nil
}

// Send unwraps a reply in VXLAN or Geneve, which has the tunnel's port at both ends.
func (r *recorder) Send(src, dst netip.AddrPort, payload []byte) error {
	if kind := r.rules.Opens(src.Port()); kind != flow.NoTunnel && src.Port() == dst.Port() {
		frame := make([]byte, header.Received6Size, header.Received6Size+len(payload))
		standIn := netip.AddrPortFrom(netip.IPv6Loopback(), dst.Port())
		header.PutReceived(frame, standIn, standIn, len(payload))
		frame = append(frame, payload...)
		var h packet.Headers
		if h.Parse(frame) == drop.None && h.Open(frame, kind) == drop.None {
			return r.record(carried(&h, frame, src.Addr(), dst.Addr()))
		}
	}
	return r.record(Packet{Src: src, Dst: dst, Payload: payload})
}

func (r *recorder) SendGRE(local, remote netip.Addr, gre []byte) error {
	frame := make([]byte, packet.EthernetSize+packet.IPv6Size)
	standIn := netip.IPv6Loopback().As16()
	header.PutEthernet(frame[:packet.EthernetSize], 0, packet.TypeIPv6)
	header.PutIPv6((*[packet.IPv6Size]byte)(frame[packet.EthernetSize:]), &standIn, &standIn, packet.ProtoGRE, uint16(len(gre)))
	frame = append(frame, gre...)
	var h packet.Headers
	if h.Parse(frame) != drop.None {
		return tile.ErrUnreachable
	}
	return r.record(carried(&h, frame, local, remote))
}

// carried returns the datagram in a tunnel from local to remote.
func carried(h *packet.Headers, frame []byte, local, remote netip.Addr) Packet {
	udp := frame[h.Inner.Next:]
	return Packet{
		Src:     netip.AddrPortFrom(h.Inner.Src(frame), binary.BigEndian.Uint16(udp)),
		Dst:     netip.AddrPortFrom(h.Inner.Dst(frame), binary.BigEndian.Uint16(udp[2:])),
		Payload: udp[packet.UDPSize:][:h.PayloadLen],
		Tunnel:  Tunnel{Encap: tile.Encap(h.Encap), Src: local, Dst: remote, Key: h.Key},
	}
}

func (r *recorder) Counts() (sent, failed uint64) { return r.total, 0 }
func (*recorder) Pending() int                    { return 0 }
func (*recorder) Flush()                          {}
func (*recorder) WaitWhenFull()                   {}
