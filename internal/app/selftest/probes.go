package selftest

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/internal/wire/reference"
)

var be = binary.BigEndian

// A role is the last byte of an address in the run's networks.
type role uint8

const (
	sender role = 1 + iota
	otherSender
	target // the one address that rules take for the host's
	otherTarget
)

const (
	srcPort, dstPort = 1000, 9000

	markSize    = 8
	labelSize   = markSize + 4 // the mark, then a serial number
	payloadSize = 24           // no frame needs padding, and a first fragment ends on 8 bytes
)

// probes makes a run's frames. Each goes to the port's address, from that or from the peer's.
type probes struct {
	mac     [6]byte
	fromMAC [6]byte
	net4    [4]byte
	net6    [16]byte
	mark    [markSize]byte
	serial  uint32
}

// newProbes draws networks in 198.18.0.0/15 and fd00::/8 that hold no address of the host's.
func newProbes(mac, fromMAC [6]byte, links []host.Link) probes {
	p := probes{mac: mac, fromMAC: fromMAC}
	rand.Read(p.mark[:])
	isDrawn := func(own netip.Prefix) bool {
		return own.Addr() == p.addr(own.Addr().Is6(), role(own.Addr().As16()[15]))
	}
	for range 100 {
		rand.Read(p.net4[:])
		rand.Read(p.net6[:])
		p.net4[0], p.net4[1], p.net6[0] = 198, 18|p.net4[1]&1, 0xfd
		if !slices.ContainsFunc(links, func(l host.Link) bool { return slices.ContainsFunc(l.Addrs, isDrawn) }) {
			break
		}
	}
	return p
}

func (p *probes) addr(v6 bool, r role) netip.Addr {
	a4, a6 := p.net4, p.net6
	a4[3] = byte(r)
	a6[15] = byte(r)
	if v6 {
		return netip.AddrFrom16(a6)
	}
	return netip.AddrFrom4(a4)
}

// A frameSpec describes a frame. The zero one is a plain IPv4 datagram from sender to target.
type frameSpec struct {
	v6, outerV6       bool
	from, to, outerTo role
	srcPort, dstPort  uint16
	vlans             []uint16
	options           bool // IPv4 options, or IPv6 extension headers

	tunnel                   reference.Tunnel
	key                      uint32
	greChecksum, greSequence bool
	outerPort                uint16
}

var (
	plain4, plain6 = frameSpec{}, frameSpec{v6: true}
	gre4, gre6     = frameSpec{tunnel: reference.GRE}, frameSpec{tunnel: reference.GRE, v6: true}
	gre4in6        = frameSpec{tunnel: reference.GRE, outerV6: true}
	gre6in6        = frameSpec{tunnel: reference.GRE, v6: true, outerV6: true}
)

func (s frameSpec) String() string {
	family := map[bool]string{false: "IPv4", true: "IPv6"}
	if s.tunnel == reference.None {
		return family[s.v6]
	}
	return family[s.v6] + " in a tunnel over " + family[s.outerV6]
}

// A probe is a frame to send.
type probe struct {
	serial   uint32
	bytes    []byte
	payload  []byte
	src, dst netip.AddrPort
	offload  sendring.Offload
}

func (p *probes) start(s frameSpec, size int) probe {
	p.serial++
	payload := be.AppendUint32(append(make([]byte, 0, size), p.mark[:]...), p.serial)
	for len(payload) < size {
		payload = append(payload, byte(p.serial)+byte(len(payload)))
	}
	return probe{
		serial: p.serial, payload: payload,
		src: netip.AddrPortFrom(p.addr(s.v6, cmp.Or(s.from, sender)), cmp.Or(s.srcPort, srcPort)),
		dst: netip.AddrPortFrom(p.addr(s.v6, cmp.Or(s.to, target)), cmp.Or(s.dstPort, dstPort)),
	}
}

// serialOf returns a frame's serial number, or 0 if it is not of this run.
func (p *probes) serialOf(frame []byte) uint32 {
	if at := bytes.Index(frame, p.mark[:]); at >= 0 && at+labelSize <= len(frame) {
		return be.Uint32(frame[at+markSize:])
	}
	return 0
}

// frame builds a frame without the engine's header writer.
// The inner addresses of a tunnel differ from the outer
// ones, so that a hash shows which the card read.
func (p *probes) frame(s frameSpec) probe {
	f := p.start(s, payloadSize)
	f.bytes = reference.Spec{
		Src: f.src, Dst: f.dst, Payload: f.payload, Options: s.options, SrcMAC: p.fromMAC[:], DstMAC: p.mac[:], VLANs: s.vlans,
		Tunnel: s.tunnel, OuterSrc: p.addr(s.outerV6, otherSender), OuterDst: p.addr(s.outerV6, cmp.Or(s.outerTo, target)),
		Key: s.key, OuterPort: s.outerPort, Checksum: s.greChecksum, Sequence: s.greSequence,
	}.Build()
	return f
}

// engineFrame builds a frame as the engine's senders do, and also returns the
// bytes that the card should make of it. It knows no VLAN, option or GRE field.
func (p *probes) engineFrame(s frameSpec, size int, can sendring.Offload) (f probe, finished []byte) {
	f = p.start(s, size)
	spec := header.Spec{SrcMAC: p.fromMAC, DstMAC: p.mac, Src: f.src, Dst: f.dst}
	if s.tunnel != reference.None {
		spec.Tunnel = header.Tunnel{Local: p.addr(s.outerV6, otherSender), Remote: p.addr(s.outerV6, target)}
	}
	var template header.Template
	template.Set(&spec)
	f.bytes, finished = make([]byte, template.Size()+size), make([]byte, template.Size()+size)
	_, f.offload = template.Write(f.bytes, f.payload, can)
	template.Write(finished, f.payload, sendring.NoOffload)
	return f, finished
}

// udp returns the UDP header and what follows.
func (f probe) udp() []byte { return f.bytes[len(f.bytes)-len(f.payload)-packet.UDPSize:] }

// fragmented marks the outermost header of an untagged frame as a fragment's.
func (f probe) fragmented(offset uint16, more bool) probe {
	ip := f.bytes[packet.EthernetSize:]
	var flag uint16
	if more {
		flag = 1
	}
	if ip[0]>>4 == 4 {
		be.PutUint16(ip[ipFragmentAt:], flag<<13|offset)
		be.PutUint16(ip[ipChecksumAt:], 0)
		be.PutUint16(ip[ipChecksumAt:], ^packet.Fold(packet.Sum(ip[:packet.IPv4Size], 0)))
		return f
	}
	const lengthAt, nextAt = 4, 6
	extension := []byte{ip[nextAt], 0, 0, 0, 0, 0, 0, 1}
	be.PutUint16(extension[2:], offset<<3|flag)
	ip[nextAt] = unix.IPPROTO_FRAGMENT
	be.PutUint16(ip[lengthAt:], be.Uint16(ip[lengthAt:])+uint16(len(extension)))
	f.bytes = slices.Insert(f.bytes, packet.EthernetSize+packet.IPv6Size, extension...)
	return f
}

// ipv4 returns the innermost header of an IPv4 datagram without options.
func (f probe) ipv4() []byte {
	return f.bytes[len(f.bytes)-len(f.udp())-packet.IPv4Size:][:packet.IPv4Size]
}

// Offsets in an IPv4 header and a UDP header.
const (
	ipFragmentAt, ipProtocolAt, ipChecksumAt = 6, 9, 10
	udpChecksumAt                            = 6
)

// withIPv4 changes one byte of the innermost IPv4 header, and mends its checksum.
func (f probe) withIPv4(at int, value byte) probe {
	ip := f.ipv4()
	ip[at] = value
	be.PutUint16(ip[ipChecksumAt:], 0)
	be.PutUint16(ip[ipChecksumAt:], ^packet.Fold(packet.Sum(ip, 0)))
	return f
}

// spoil makes a checksum field wrong, and not zero.
func spoil(field []byte) { be.PutUint16(field, be.Uint16(field)%0xff00+1) }
