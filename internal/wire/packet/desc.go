// Package packet parses and builds UDP datagrams in Ethernet frames, plain or
// inside a tunnel. No input makes it panic, and it allocates nothing.
package packet

import (
	"encoding/binary"
	"net/netip"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

var be = binary.BigEndian

// Encap says what lies between a frame's first IP header and its datagram.
type Encap uint8

// The encapsulations.
const (
	Plain       Encap = iota
	GRE               // IP, or anything else but the two below
	GREEthernet       // protocol 0x6558
	ERSPAN
	VXLAN
	Geneve
)

// Flags describe a delivered packet.
type Flags uint8

// The flags.
const (
	ViaKernel Flags = 1 << iota // a socket delivered it, and its outer headers are made up
	Kept
	LinkKnown // see Desc.Link
	PortKnown // the high four bits hold the port, as they do with Kept
)

const flagsPortShift = 4

// WithPort returns f with the index of the engine's interface on which the packet
// arrived, from 0 to 15.
func (f Flags) WithPort(n int) Flags {
	return f%(1<<flagsPortShift) | PortKnown | Flags(n)<<flagsPortShift
}

// Port returns the index of the interface on which the packet arrived, if f tells.
func (f Flags) Port() (n int, ok bool) { return int(f >> flagsPortShift), f&(Kept|PortKnown) != 0 }

// A Desc locates a delivered packet. It fills 32 bytes and holds no pointer, so
// writing one costs the collector nothing.
type Desc struct {
	Frame uintptr
	Stamp uint64 // in the units of the queue's clock

	PayloadAt  uint32 // datagrams that a socket coalesced share one set of headers
	PayloadLen uint16
	Trailer    uint16 // bytes of the frame after the payload

	IPAt  uint16 // the innermost IP header
	UDPAt uint16 // 0 if the payload is a tunnel's whole content
	Flow  uint16
	Encap Encap
	Flags Flags
}

// Payload returns the datagram's data.
func (d *Desc) Payload() []byte {
	return mem.At[[1 << 16]byte](d.Frame + uintptr(d.PayloadAt))[:d.PayloadLen:d.PayloadLen]
}

// Head returns the frame up to its payload.
func (d *Desc) Head() []byte {
	if d.UDPAt != 0 {
		return mem.Slice[byte](d.Frame, int(d.UDPAt)+UDPSize)
	}
	return mem.Slice[byte](d.Frame, int(d.PayloadAt))
}

// Tail returns the frame from its payload on.
func (d *Desc) Tail() []byte {
	return mem.Slice[byte](d.Frame+uintptr(d.PayloadAt), int(d.PayloadLen)+int(d.Trailer))
}

// Bytes returns the frame, if it is in one piece, as all are but those that a
// UDP socket coalesced.
func (d *Desc) Bytes() []byte {
	return mem.Slice[byte](d.Frame, int(d.PayloadAt)+int(d.PayloadLen)+int(d.Trailer))
}

// Src returns the datagram's source.
func (d *Desc) Src() netip.AddrPort { return d.endpoint(0) }

// Dst returns the datagram's destination.
func (d *Desc) Dst() netip.AddrPort { return d.endpoint(1) }

func (d *Desc) endpoint(side uintptr) netip.AddrPort {
	var port uint16
	if d.UDPAt != 0 {
		port = be.Uint16(mem.At[[2]byte](d.Frame + uintptr(d.UDPAt) + 2*side)[:])
	}
	ip := d.Frame + uintptr(d.IPAt)
	if *mem.At[byte](ip)>>4 == 4 {
		return netip.AddrPortFrom(netip.AddrFrom4(*mem.At[[4]byte](ip + 12 + 4*side)), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(*mem.At[[16]byte](ip + 8 + 16*side)), port)
}
